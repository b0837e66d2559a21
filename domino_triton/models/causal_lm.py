"""The language-model head: logits over the vocabulary, and the loss on the next token."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..nn.balance import expert_usage
from ..nn.distillation import Distillation
from ..nn.hidden_states import whole_hidden
from ..nn.mean_loss import MeanLoss
from ..nn.objective import Objective
from .balancing import selection_biases, usage_without_bias
from .decoder import check_ids, check_unsupported
from .generating import Generated, generate_text
from .kept_logits import KeptLogits
from .model import Model
from .output import Output
from .teachers import DistillationOutput, TeacherPass
from .token_reader import BatchTensors


class CausalLM(Model):
    """A decoder whose head is `nn/lm_head.py: LMHead`, like transformers' `...ForCausalLM`."""

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        *,
        temperature: float = 1.0,
        teacher: Model | None = None,
        keep_logits: bool = False,
        logits_to_keep: int | Tensor = 0,
        dropout_key: Tensor | int | None = None,
        first_row: Tensor | int | None = None,
        output_logits: bool | None = None,
        output_router_logits: bool | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        max_length_q: int | None = None,
        max_length_k: int | None = None,
        seq_idx: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        _details: bool = False,
    ) -> Output:
        """Runs a [batch, sequence] of ids. With labels it gives the loss, and without, the logits.

        The loss is the mean over the labelled tokens of all dp ranks, or their sum divided by
        `num_items_in_batch`.

        temperature:          Divides the logits from which the loss is taken.
        teacher:              Another language model. The loss is then the KL divergence from its
                              predictions at the labelled tokens.
        logits_to_keep:       Returns the logits of only so many last positions, or of these.
        keep_logits:          Keeps this rank's logits for the backward pass, whatever their size.
        dropout_key:          Dropout masks follow from it and from each token's index in the
                              global batch, which for the first token here is `first_row`.
        output_logits:        False spares a call without labels the vocabulary's matmul.
        output_router_logits: Returns them, and adds the experts' balancing loss if transformers
                              does in this family. It defaults to the config's.
        cu_seq_lens_q, cu_seq_lens_k, seq_idx:
                              Where documents begin, from transformers' flattening collator. Its
                              two `max_length`s size other kernels' grids; ours need no bound.
        token_type_ids, mm_token_type_ids:
                              From a multimodal model's processor. They must be 0, for text.
        """
        check_ids("input_ids", input_ids, input_ids.shape)
        check_unsupported(use_cache, return_dict)
        if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
            raise ValueError(f"temperature={temperature!r} is not a positive number")
        decoder = self.decoder
        device = self.ranks.device
        shape = input_ids.shape
        wanted = None
        teacher_pass = None
        objective: Objective | None = None
        if labels is None:
            _refuse_options_of_labels(num_items_in_batch, temperature, teacher, keep_logits)
        else:
            _check_labels(labels, input_ids, output_logits)
            kept = keep_logits and torch.is_grad_enabled()
            objective = decoder.head.mean_loss(kept, _details, num_items_in_batch is not None)
        if labels is None and output_logits is not False:
            wanted = KeptLogits.of(logits_to_keep, shape, device)
            objective = wanted.objective
        elif isinstance(logits_to_keep, Tensor) or logits_to_keep:
            raise ValueError(
                "logits_to_keep needs a call that returns logits, so one without labels; "
                "with labels, set those of the other positions to -100"
            )
        with_routers = self._returns_router_logits(output_router_logits)
        if teacher is not None:
            teacher_pass = TeacherPass.of(
                teacher,
                self,
                input_ids=input_ids,
                attention_mask=attention_mask,
                position_ids=position_ids,
                cu_seq_lens_q=cu_seq_lens_q,
                cu_seq_lens_k=cu_seq_lens_k,
                seq_idx=seq_idx,
            )
            assert isinstance(objective, MeanLoss)
            objective = Distillation(**objective.settings(), teacher_width=teacher_pass.head.hidden)

        given = BatchTensors(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            labels=labels,
            cu_seq_lens_q=cu_seq_lens_q,
            cu_seq_lens_k=cu_seq_lens_k,
            seq_idx=seq_idx,
            token_type_ids=token_type_ids,
            mm_token_type_ids=mm_token_type_ids,
        )
        tokens = decoder.read_tokens(
            given,
            share_prompts=True,
            objective=objective,
            router_logits=with_routers,
            temperature=temperature,
            dropout_key=dropout_key,
            first_row=first_row,
        )
        for more in filter(None, [wanted, teacher_pass]):
            tokens = more.added_to(tokens)
        labelled = tokens.labelled
        results = decoder.run(tokens, None if labels is None else tokens.label_count)

        rows = tokens.inputs.rows
        hidden, *per_token = results.outputs
        # Each layer with experts gives their usage, and then its router's logits if asked to.
        usages = results.side_outputs[::2] if with_routers else results.side_outputs
        router_logits = results.side_outputs[1::2] if with_routers else []
        usage = expert_usage(usages) if usages else None
        loss_usage = None
        if usage is not None and with_routers and selection_biases(decoder):
            loss_usage = usage_without_bias(usage, router_logits, rows, decoder.experts[0].top_k)
        if decoder.family.returns_probabilities:
            router_logits = [tuple(chunk.softmax(1) for chunk in each) for each in router_logits]
        adds_aux_loss = with_routers and decoder.family.aux_loss
        if labels is None:
            return Output(
                rows=rows,
                hidden=lambda: hidden,
                logits=decoder.head.shaped(wanted.logits(rows, per_token[0])) if wanted else None,
                usage=usage,
                loss_usage=loss_usage,
                router_logits=router_logits,
                lists_aux_loss=adds_aux_loss,
            )

        def over_replicas(own: Tensor | None) -> Tensor | None:
            return None if own is None else decoder.sum_over_replicas(own, results.error)

        count = results.label_count if num_items_in_batch is None else num_items_in_batch
        in_plan = isinstance(tokens.inputs.objective, MeanLoss)
        if in_plan:
            own = per_token.pop(0)[-1]
        elif teacher_pass is None:
            own = -rows.put_back_predictions(per_token[0]).where(labelled, 0).sum()
        else:
            teacher_pass.keep_for_backward(hidden[0])
            own = rows.put_back(per_token[-2]).where(labelled, 0).sum()
        if not in_plan or num_items_in_batch is not None:
            own = own / decoder.divisor(count)
        is_whole = in_plan and self.ranks.dp.size == 1
        loss = own if is_whole else decoder.sum_over_replicas(own, results.error)
        chunk_rows = len(per_token[0][0]) - rows.fork_slots
        output = (Output if teacher_pass is None else DistillationOutput)(
            rows=rows,
            hidden=partial(whole_hidden, hidden, chunk_rows, self.ranks),
            loss=loss,
            own_loss=own,
            on_token_gradient=decoder.head.note_token_gradient,
            per_token=per_token,
            labelled=labelled,
            error=results.error,
            usage=over_replicas(usage),
            own_usage=usage,
            loss_usage=over_replicas(loss_usage),
            router_logits=router_logits,
            lists_aux_loss=adds_aux_loss,
        )
        if adds_aux_loss:
            output.loss = loss + self.config.router_aux_loss_coef * output.aux_loss
        return output

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: Any = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **fields: Any,
    ) -> Tensor | Generated:
        """Continues a padded [batch, sequence] of prompts, and returns them with the new tokens.

        `fields` are those of transformers' `GenerationConfig`. They take precedence over
        `generation_config`, and that over the model's own. Every rank of a tp group calls it.
        """
        given = [each for each in (inputs, input_ids) if each is not None]
        if len(given) != 1 or not isinstance(given[0], Tensor):
            raise TypeError("generate takes one tensor of ids, as in generate(**tokenizer(...))")
        return generate_text(self, given[0], attention_mask, generation_config, fields)

    def _returns_router_logits(self, asked: bool | None) -> bool:
        if not self.decoder.has_experts:
            if asked:
                raise ValueError("output_router_logits=True needs a model with experts")
            return False
        if asked is None:
            asked = getattr(self.config, "output_router_logits", False)
        return bool(asked)


def _refuse_options_of_labels(
    num_items_in_batch: Tensor | int | None,
    temperature: float,
    teacher: Model | None,
    keep_logits: bool,
) -> None:
    if teacher is not None:
        raise ValueError("a teacher needs labels, which say at which tokens it is followed")
    if num_items_in_batch is not None:
        raise ValueError("num_items_in_batch divides the loss, so it needs labels")
    if temperature != 1 or keep_logits:
        raise ValueError(
            "temperature and keep_logits bear on the labels' log-probabilities, so they need labels"
        )


def _check_labels(labels: Tensor, input_ids: Tensor, output_logits: bool | None) -> None:
    check_ids("labels", labels, input_ids.shape)
    if output_logits:
        raise ValueError(
            "output_logits=True needs a call without labels; "
            "one with labels never gathers the logits"
        )
