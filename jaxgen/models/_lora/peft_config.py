"""Checks an `adapter_config.json`, and says what PEFT would do with each module under it."""

import math
import re
from collections.abc import Mapping
from typing import Any

from jaxgen._core.warn import warn
from jaxgen.models._checkpoints.heads import HEADS
from jaxgen.models._lora.factors import is_named

READ = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
}
OF_NO_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "eva_config"),
    "fan_in_fan_out",  # PEFT corrects it to fit each module.
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),  # Each serves only an option that is refused.
}
RESTRICTED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other initialisations also change the base's weights.
    "init_lora_weights": (True, "gaussian", "eva", "mica", "nora", "orthogonal"),
    **dict.fromkeys(("trainable_token_indices", "target_parameters", "layer_replication"), ()),
    **dict.fromkeys(("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens"), ()),
    **dict.fromkeys(("arrow_config", "astra_config", "corda_config", "kasa_config", "loftq_config"), ()),
    **dict.fromkeys(("lora_ga_config", "megatron_config", "monteclora_config", "velora_config"), ()),
}
"""Options that must be off, or have one of these values."""

_HEAD_MODULES = {*HEADS, "pre_classifier"}  # PEFT lists the last for any classifier, though no decoder has it.
_DEFAULT_RANK_AND_ALPHA = 8
_INDEX_IN_STACK = r"(?:^|.*?\.){}\.(?P<i>\d+)\."
_FIRST_INDEX = re.compile(r".*?\.[^.]*\.(?P<i>\d+)\.")


class PeftConfig:
    """The options of the adapter called `name`, checked.

    Modules are named as in the adapter's own tensors, which is how they were named in the model that it was trained on.
    """

    def __init__(self, name: str, fields: Mapping[str, Any]) -> None:
        self._name, self.fields = name, fields
        for field, allowed in RESTRICTED.items():
            if (value := fields.get(field)) and value not in allowed:
                raise self._unsupported(field)
        if set(self._list("modules_to_save", str, "a string")) - _HEAD_MODULES:
            raise self._unsupported("modules_to_save")
        if unknown := [field for field in fields if fields[field] and field not in {*READ, *OF_NO_EFFECT, *RESTRICTED}]:
            warn(f"ignoring {', '.join(unknown)} in the adapter {name}: jaxgen knows no such option of LoRA")

        self._ranks = self._by_pattern("r", "rank_pattern")
        self._alphas = self._by_pattern("lora_alpha", "alpha_pattern")
        self._targets, self._excluded = self._modules("target_modules"), self._modules("exclude_modules")
        self._layers = self._list("layers_to_transform", int, "a layer's index")
        stacks = self._list("layers_pattern", str, "a string")
        self._layer_indices = [self._regex("layers_pattern", stack, _INDEX_IN_STACK) for stack in stacks]

    def rank(self, module: str) -> int:
        return _first_match(self._ranks, module)

    def alpha(self, module: str) -> float:
        """What gives the module's scale when it is divided by the rank."""
        return _first_match(self._alphas, module) * (self.rank(module) ** 0.5 if self.fields.get("use_rslora") else 1.0)

    def targets(self, module: str) -> bool:
        """Whether PEFT gives this module factors."""
        if _selects(self._excluded, module):
            return False
        if not self._targets or self.fields["target_modules"] == "all-linear":
            return self._is_in_layers(module)
        if isinstance(self._targets, re.Pattern) or module in self._targets:
            return _selects(self._targets, module)
        return _selects(self._targets, module) and self._is_in_layers(module)

    def _is_in_layers(self, module: str) -> bool:
        matches = (pattern.match(module) for pattern in self._layer_indices or [_FIRST_INDEX])
        return not self._layers or next((int(match["i"]) for match in matches if match), None) in self._layers

    def _by_pattern(self, usual: str, exceptions: str) -> list[tuple[re.Pattern[str], Any]]:
        """Each exception's pattern and value, and last the usual value, with a pattern that matches any module."""
        if not isinstance(patterns := self.fields.get(exceptions) or {}, dict):
            raise self._malformed(exceptions, "an object from patterns to numbers", patterns)
        entries = [(exceptions, *entry) for entry in patterns.items()]
        entries.append((usual, ".*", self.fields.get(usual, _DEFAULT_RANK_AND_ALPHA)))
        for field, _, value in entries:
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
                raise self._malformed(field, "a positive number" + " for each pattern" * (field == exceptions), value)
        return [(self._regex(field, pattern, r"(.*\.)?({})"), value) for field, pattern, value in entries]

    def _modules(self, field: str) -> re.Pattern[str] | list[str]:
        if (value := self.fields.get(field)) and isinstance(value, str):
            return self._regex(field, value)
        return self._list(field, str, "a string")

    def _list(self, field: str, kind: type, described: str) -> list[Any]:
        value = self.fields.get(field)
        items = [] if value in (None, "") else value if isinstance(value, list) else [value]
        if any(type(item) is not kind for item in items):
            raise self._malformed(field, f"{described} or a list of them", value)
        return items

    def _regex(self, field: str, pattern: str, within: str = "{}") -> re.Pattern[str]:
        try:
            return re.compile(within.format(pattern))
        except re.error as error:
            raise self._malformed(field, f"a regular expression ({error.msg})", pattern) from None

    def _unsupported(self, field: str) -> ValueError:
        return ValueError(
            f"the adapter {self._name} sets {field}={self.fields[field]!r}, which is not supported; merge it into its "
            "base with PEFT's merge_and_unload, and load that checkpoint"
        )

    def _malformed(self, field: str, allowed: str, value: object) -> ValueError:
        return ValueError(f"{field} in the adapter {self._name} must be {allowed}, got {value!r}")


def _first_match(values: list[tuple[re.Pattern[str], Any]], module: str) -> Any:
    return next(value for pattern, value in values if pattern.fullmatch(module))


def _selects(selection: re.Pattern[str] | list[str], module: str) -> bool:
    """A regular expression must match the whole name, and a list must hold the name or its end."""
    if isinstance(selection, re.Pattern):
        return bool(selection.fullmatch(module))
    return any(is_named(module, target) for target in selection)
