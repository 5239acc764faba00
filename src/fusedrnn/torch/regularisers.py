"""The descriptor of `recurrent_dropout`, `weight_dropout` and `zoneout`, which checks them when they are set."""

from typing import Any

from torch import nn

from fusedrnn.layers.options import checked_stack
from fusedrnn.torch.options import format_rates, parse_rates


class Regulariser:
    """Its value lives in `_fused_regularisers`, which a module has only while a regulariser is on.

    So an accelerated subclass that had an attribute of the same name keeps it, with its own meaning.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        try:
            return vars(module)[self._name] if self._name in vars(module) else nn.Module.__getattr__(module, self._name)
        except AttributeError:
            return parse_rates(module._fused_regularisers.get(self._name, "0"))

    def __set__(self, module: Any, value: Any) -> None:
        name, attributes = self._name, vars(module)
        if name in attributes:
            attributes[name] = value
            return
        checked = getattr(checked_stack(**module._options().stack()._asdict() | {name: value}), name)
        rates = {other: text for other, text in attributes.pop("_fused_regularisers", {}).items() if other != name}
        if checked:
            rates[name] = format_rates(checked[0] if name == "zoneout" and len(set(checked)) == 1 else checked)
        if rates:
            attributes["_fused_regularisers"] = dict(sorted(rates.items()))
