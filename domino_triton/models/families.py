"""Finds a config's family among the tables, and refuses by name what it asks for and we lack."""

import difflib
from typing import Any

from .family import Family
from .quantized import check_quantization
from .readings import unsupported
from .tables import dense, gemma4, hybrid, latent, sigmoid, sparse

FAMILIES = {
    model_type: family
    for tables in (dense, sparse, sigmoid, latent, hybrid, gemma4)
    for model_type, family in tables.FAMILIES.items()
}
# The one value of each that we support, in every family.
_REQUIRED = {
    "is_causal": True,
    "output_attentions": False,
    "output_hidden_states": False,
}


def family_named(model_type: Any) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        nearest = difflib.get_close_matches(str(model_type)[:64].lower(), FAMILIES, cutoff=0)
        raise ValueError(
            f"the config has model_type={model_type!r:.80}, which is not supported; "
            f"the nearest that we have are {', '.join(nearest)}, "
            f"and the others are {', '.join(sorted(FAMILIES.keys() - nearest))}"
        )
    return FAMILIES[model_type]


def family_of(config: Any) -> Family:
    """Returns the config's table, after checking the settings that it requires."""
    family = family_named(config.model_type)
    check_quantization(config)
    for name, only in (*family.required.items(), *_REQUIRED.items()):
        allowed = only if isinstance(only, tuple) else (only,)
        value = getattr(config, name, allowed[0])
        unset = value is None and not only
        if value not in allowed and not unset:
            raise unsupported(name, value, f"only {' or '.join(map(str, allowed))}")
    return family
