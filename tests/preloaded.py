"""Does once, in the server that ranks are forked from, what each of them would otherwise repeat."""

import gc
import importlib

MODULES = [
    "tests.reference",
    "tests.adapters",
    "tests.trainers",
    "tests.nf4",
    "domino_triton.cli.app",
    "domino_triton.run.loop",
    "domino_triton.tuning.plans",
    "chardet",
    "hypothesis.strategies",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "numpy.ctypeslib",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "triton.experimental.gluon",
    "trl.trainer.dpo_trainer",
    "trl.trainer.grpo_trainer",
    "trl.trainer.kto_trainer",
    "trl.trainer.reward_trainer",
    "trl.trainer.rloo_trainer",
    "trl.trainer.sft_trainer",
    "xopen",
]


def _load_each_family():
    import transformers

    from tests.reference import FAMILIES, WITH_HEAD

    for family in FAMILIES.keys() - WITH_HEAD.keys():
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]


def _build_the_table_of_checkpoint_names():
    """transformers compiles hundreds of patterns at its first load, save or adapter."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")


gc.disable()
try:
    for module in MODULES:
        importlib.import_module(module)
    _load_each_family()
    _build_the_table_of_checkpoint_names()
finally:
    gc.freeze()  # A collection would otherwise copy every page that a rank was forked with.
    gc.enable()
