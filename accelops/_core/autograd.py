"""The autograd node of a call, and the kernel on the dispatcher's Autograd key.

The public ways fail: under `torch.library.register_autograd`, `torch.func.jvp` gives zeros and `torch.func.grad`
raises; an outer `autograd.Function` gives zeros for a nested jvp and breaks `torch.compile`. So this kernel does what a
built-in operator's does: it handles its own level's tangents and reverse node, and redispatches for the levels below.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import backends, torch_private
from .checks import direct_plan
from .entry import Entry, outputs_of
from .execution import execute
from .gradients import has_tangent, rule_of, split
from .protocol import Plan
from .signature import Call, Tensors

_NOTHING = nullcontext()
_LEADING = 4  # A node has this many arguments before its tensors.


class Autograd:
    """Differentiable calls of one operator, forward and backward."""

    def __init__(self, forward: Entry, backward: Entry) -> None:
        self.operator = forward.operator
        self.signature = forward.signature
        self.entries = forward, backward
        self.rule = rule_of(self.operator, self.call)
        # These classes only give `grad_fn` its name.
        self.nodes: list[Any] = [type(each.name.title().replace("_", ""), (_Node,), {}) for each in self.entries]
        self.has_constants = not all(slot.gradient for slot in self.signature.operands)
        self.refuses_some = any(slot.refuses_gradient for slot in self.signature.operands)
        self.varies = [slot.gradient for slot in self.signature.operands]

    def call(self, call: Call) -> Tensors:
        """By the shortest way. The call's options must be checked ones."""
        if (plan := direct_plan(self.operator, call)) is not None:
            return self.directly(call, plan)
        entry = self.entries[call.needs is not None]
        return outputs_of(entry.op(*entry.arguments_of(call)))

    def directly(self, call: Call, plan: Plan) -> Tensors:
        """Without the dispatcher, for a call that nothing else observes."""
        if torch.is_grad_enabled():
            for tensor in call.tensors:
                if tensor is not None and tensor.requires_grad:
                    checked = Call(call.tensors, plan.options, call.lengths, call.needs)
                    variables = self._variables(checked, call.tensors)
                    outputs: Tensors = self.nodes[plan.backward].apply(
                        self, checked, partial(execute, plan), call.tensors, *variables
                    )
                    return outputs
        return execute(plan.unrecorded, call.tensors)

    def kernel(self, entry: Entry, keyset: object, *args: object) -> object:
        """This is registered on the Autograd key."""
        torch_private.check_transforms()
        call = entry.call_of(args)
        if not any(map(has_tangent, call.tensors)):
            return entry.returned(self._recorded(entry, keyset, call, call.tensors))
        self._refuse_changes(call, has_tangent)
        outputs = self._recorded(entry, keyset, call, split(call.tensors)[0])
        if entry.backward:
            tangents = self.rule.tangents_of_backward(call)
        else:
            found = self.rule.tangents(call, self._saved(outputs))
            tangents = [each if index in self.signature.visible else None for index, each in enumerate(found)]
        return entry.returned([_dual(output, tangent) for output, tangent in zip(outputs, tangents, strict=True)])

    def _recorded(self, entry: Entry, keyset: object, call: Call, primals: Tensors) -> Tensors:
        def below(tensors: Tensors) -> Tensors:
            inner = call._replace(tensors=tensors)
            shortcut = partial(entry.run, inner)
            return outputs_of(
                torch_private.below_autograd(entry.op, keyset, partial(entry.arguments_of, inner), shortcut)
            )

        variables = self._variables(call, primals)
        if not (torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in variables)):
            return below(primals)
        with torch_private.recording() as forward_mode:

            def with_both_modes(tensors: Tensors) -> Tensors:
                with torch_private.modes_restored(forward_mode):
                    return below(tensors)

            outputs: Tensors = self.nodes[entry.backward].apply(self, call, with_both_modes, primals, *variables)
            return outputs

    def _variables(self, call: Call, tensors: Tensors) -> Tensors:
        """With None for the constants. A saved result is one, since the rules derive it from the operands again."""
        if not (self.has_constants or (self.signature.saved and call.needs is not None)):
            return tensors
        if self.refuses_some and torch.is_grad_enabled():
            self._refuse_changes(call, lambda tensor: tensor.requires_grad)
        varies = self.signature.per_tensor(self.varies, call.lengths)
        if call.needs is not None:
            varies = [*[True] * len(self.signature.visible), *varies, *[False] * len(self.signature.saved)]
        return [tensor if each else None for tensor, each in zip(tensors, varies, strict=True)]

    def _refuse_changes(self, call: Call, changes: Callable[[Tensor], bool]) -> None:
        operands = call.tensors if call.needs is None else self.signature.parts(call.tensors)[1]
        for slot, tensor in zip(
            self.signature.per_tensor(self.signature.operands, call.lengths), operands, strict=True
        ):
            if slot.refuses_gradient and tensor is not None and changes(tensor):
                raise ValueError(
                    f"{slot.name} requires a gradient, which {self.operator.name} has not got for it; "
                    f"pass {slot.name}.detach()"
                )

    def _saved(self, results: Tensors) -> Tensors:
        """An optional result that is left out comes from the dispatcher as a tensor with no elements."""
        saved = []
        for index in self.signature.saved:
            result = results[index]
            left_out = index in self.signature.optional and result is not None and result.numel() == 0
            saved.append(None if left_out else result)
        return saved

    def save(self, ctx: Any, call: Call, outputs: Tensors, variables: Tensors) -> None:
        """The call's tensors still have their tangents, which forward mode over this node's backward needs."""
        tensors, options, lengths, needs = call
        ctx.autograd = self
        ctx.settings = options, lengths, needs
        ctx.backend = backends.override.get()
        ctx.absent = [place for place, tensor in enumerate(variables) if tensor is None]
        ctx.unread = unread = []
        ctx.set_materialize_grads(False)
        kept = list(tensors)
        if needs is None and (self.operator.unread or isinstance(self.operator.gradient, str)):
            required = tuple([each is not None and each.requires_grad for each in variables])
            for place, read in enumerate(self.operator.reads(required, lengths, options)):
                if not read and (tensor := kept[place]) is not None and tensor.is_floating_point():
                    # Zeros cost little for a leaf or a bias, and an optimiser treats them otherwise than no gradient.
                    linked = self.operator.unread and required[place] and (tensor.is_leaf or tensor.dim() <= 1)
                    unread.append((place, tensor.shape, tensor.dtype, tensor if linked else None))
                    kept[place] = None
        if needs is None and (len(outputs) > 1 or self.signature.saved):
            hidden = [each for index, each in enumerate(outputs) if index not in self.signature.visible]
            ctx.mark_non_differentiable(*[each for each in hidden if each is not None])
            ctx.results = [None if output is None else (output.shape, output.dtype) for output in outputs]
            kept += self._saved(outputs)
        ctx.save_for_backward(*kept)

    def differentiate(self, ctx: Any, grads: Tensors, like: Tensor, needs: Sequence[bool]) -> Tensors:
        options, lengths, computed = ctx.settings
        tensors = list(ctx.saved_tensors)
        if computed is not None:  # This is the node of a backward call.
            changes = [grad if need else None for grad, need in zip(grads, computed, strict=True)]
            if all(change is None for change in changes):
                return [None] * len(needs)
            return self.rule.gradients_of_backward(Call(tensors, options, lengths, computed), changes, needs)
        for place, shape, dtype, linked in ctx.unread:
            if torch.is_grad_enabled() and linked is not None:
                tensors[place] = linked
            else:
                tensors[place] = torch.zeros((), dtype=dtype, device=like.device).expand(shape)
        for place in range(len(needs), len(tensors)):
            if tensors[place] is not None:
                tensors[place] = tensors[place].detach()
        if len(grads) > 1:
            grads = self._of_visible_results(ctx, grads, like)
        return self.rule.gradients(Call([*grads, *tensors], options, lengths, tuple(needs)))

    def _of_visible_results(self, ctx: Any, grads: Tensors, like: Tensor) -> Tensors:
        """A user's function gets zeros for a result that was not used. The definition can leave that result out."""
        operator = self.operator
        fills = operator.gradient is not None or any(True in kernel.backward for kernel in operator.kernels)
        found = []
        for index in self.signature.visible:
            shape, dtype = ctx.results[index]
            missing = fills and grads[index] is None and dtype.is_floating_point
            found.append(like.new_zeros(shape, dtype=dtype) if missing else grads[index])
        return found


class _Node(torch_private.Function):  # type: ignore[misc]
    _compiled_autograd_key = staticmethod(torch_private.compiled_autograd_key)

    @staticmethod
    def forward(
        ctx: Any,
        autograd: Autograd,
        call: Call,
        run: Callable[[Tensors], Tensors],
        primals: Tensors,
        *variables: Tensor,
    ) -> tuple[Tensor | None, ...]:
        outputs = tuple(run(primals))
        autograd.save(ctx, call, outputs, variables)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[_LEADING:]
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * (_LEADING + len(needs))
        # Compiled autograd cannot read a context variable. Its graph's operators read it when they run.
        compiling = torch.compiler.is_dynamo_compiling()
        if not compiling and sum(needs) > 1 and torch_private.may_leave_out_nodes():
            needs = _asked_for(ctx)
        backend = ctx.backend if compiling or backends.override.get() is None else None
        device = "cpu" if given[0].is_cpu else given[0].device.type
        # torch 2.7 cannot compile the question whether a device has autocast.
        has_autocast = compiling or device == "cpu" or torch.amp.is_autocast_available(device)
        autocast = has_autocast and torch.is_autocast_enabled(device)
        if not (backend or autocast):
            return None, None, None, None, *ctx.autograd.differentiate(ctx, grads, given[0], needs)
        with (
            backends.using(backend) if backend else _NOTHING,
            torch_private.without_autocast(device) if autocast else _NOTHING,
        ):
            return None, None, None, None, *ctx.autograd.differentiate(ctx, grads, given[0], needs)


def _asked_for(ctx: Any) -> list[bool]:
    """`torch.autograd.grad` and `backward(inputs=...)` may want fewer gradients than there are to be had."""
    asked = [node is not None and torch_private.is_asked_for(node) for node, _ in ctx.next_functions]
    for place in ctx.absent:  # These have no edge.
        asked.insert(place, False)
    return asked


def _dual(output: Tensor | None, tangent: Tensor | None) -> Tensor | None:
    if output is None or tangent is None or not output.is_floating_point():
        return output
    return forward_ad.make_dual(output, tangent.to(output.dtype), level=0)  # type: ignore[no-any-return]
