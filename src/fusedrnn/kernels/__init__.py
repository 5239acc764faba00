"""The generated code, and the plans that drive it. docs/architecture.md follows one call through these folders."""
