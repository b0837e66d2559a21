"""Qwen3-VL's text models with a head, which transformers has only in the multimodal class.

Each takes its `forward`, with the loss, from the language model that is most like it. They have the
names that an export gives as its architecture.
"""

import transformers
from torch import nn


def _build(self, config, text_model):
    transformers.PreTrainedModel.__init__(self, config)
    self.model = text_model(config)
    self.vocab_size = config.vocab_size
    self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
    self.post_init()


class Qwen3VLTextModel(transformers.Qwen3ForCausalLM):
    config_class = transformers.Qwen3VLTextConfig

    def __init__(self, config):
        _build(self, config, transformers.Qwen3VLTextModel)


class Qwen3VLMoeTextModel(transformers.Qwen3MoeForCausalLM):
    config_class = transformers.Qwen3VLMoeTextConfig

    def __init__(self, config):
        _build(self, config, transformers.Qwen3VLMoeTextModel)
        self.router_aux_loss_coef = config.router_aux_loss_coef
        self.num_experts = config.num_experts
        self.num_experts_per_tok = config.num_experts_per_tok


WITH_HEAD = {"qwen3_vl_text": Qwen3VLTextModel, "qwen3_vl_moe_text": Qwen3VLMoeTextModel}
