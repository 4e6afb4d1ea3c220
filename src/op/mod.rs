//! The fused op as a backend extension.
//!
//! A call has a varying number of tensors, which `#[backend_extension]` cannot route, so each side
//! is written out: dispatch here, then autodiff, fusion and CubeCL.

mod ahead;
mod autodiff;
mod cube;
mod custom;
mod fusion;
mod graph;
mod linear;
mod norm;
mod rotary;

pub(crate) use {
    ahead::Outlines,
    linear::{has_library, linear},
    norm::norm,
    rotary::Turned,
};

use crate::{
    calls::Extra,
    check::{Checked, real_dtype},
    placement::Placement,
};
use burn::{
    backend::{
        Autodiff, Backend, BackendTensor, Cube, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind,
        autodiff::checkpoint::strategy::{BalancedCheckpointing, NoCheckpointing},
        tensor::FloatTensor,
    },
    tensor::{GradientCheckpointingStrategy, Tensor},
};
use burn_flash_attention_kernels::{
    self as kernels, Call, Compiling, Gradients, Incoming, Inputs, Outputs, Refusal, TableCache, plan::Plan,
};
use std::sync::Arc;

/// A backend that runs the kernels. Its int and bool tensors have the type of its float tensors.
///
/// q, k, v, the output and their gradients may each be a pack of three axes.
trait FusedAttention: Backend {
    fn attend(call: &Arc<Call>, inputs: Inputs<FloatTensor<Self>>) -> Outputs<FloatTensor<Self>>;

    /// The output alone. Under fusion, each result that is dropped costs as much host time as a small op.
    fn attend_for_output(call: &Arc<Call>, inputs: Inputs<FloatTensor<Self>>) -> FloatTensor<Self>;

    /// `learned` numbers the captures whose gradients are wanted.
    fn attend_backward(
        call: &Arc<Call>,
        inputs: Inputs<FloatTensor<Self>>,
        saved: Outputs<FloatTensor<Self>>,
        incoming: Incoming<FloatTensor<Self>>,
        learned: &[usize],
    ) -> Gradients<FloatTensor<Self>>;

    /// An operation with one kernel and no more to it.
    fn custom(operation: &Arc<custom::Operation>, inputs: Vec<FloatTensor<Self>>) -> Vec<FloatTensor<Self>>;

    fn overwrite(target: FloatTensor<Self>, source: FloatTensor<Self>) -> Result<(), Refusal>;
}

/// A tensor of `B`, which may have a place in the autodiff graph.
enum Operand<B: Backend> {
    Plain(FloatTensor<B>),
    Graphed(FloatTensor<Autodiff<B>>),
}

impl<B: Backend> Operand<B> {
    fn into_plain(self) -> FloatTensor<B> {
        match self {
            Self::Plain(tensor) => tensor,
            Self::Graphed(tensor) => tensor.primitive().clone(),
        }
    }

    fn plain(&self) -> FloatTensor<B> {
        match self {
            Self::Plain(tensor) => tensor.clone(),
            Self::Graphed(tensor) => tensor.primitive().clone(),
        }
    }
}

fn unwrap(kind: DispatchTensorKind) -> Operand<Cube> {
    match kind {
        DispatchTensorKind::Autodiff(inner) => unwrap(*inner),
        DispatchTensorKind::Cube(BackendTensor::Autodiff(tensor)) => Operand::Graphed(tensor),
        DispatchTensorKind::Cube(
            BackendTensor::Float(tensor) | BackendTensor::Int(tensor) | BackendTensor::Bool(tensor),
        ) => Operand::Plain(tensor),
        _ => unreachable!("the tensors were checked to be on one CubeCL device, and not quantized"),
    }
}

/// A call that has been planned for the kernels.
pub(crate) struct Fused<'a> {
    pub checked: Checked,
    pub plan: Plan,
    pub tables: Arc<TableCache>,
    pub placement: &'a Placement,
}

fn plain<const D: usize>(tensor: FloatTensor<Cube>) -> Tensor<D> {
    let kind = DispatchTensorKind::Cube(BackendTensor::Float(tensor));
    Tensor::from_dispatch(DispatchTensor { kind, autodiff: DispatchAutodiffContext::Disabled })
}

/// Each row's largest score.
fn max_scores(call: &Call, normalizer: Tensor<4>) -> Tensor<3> {
    if call.problem.row_shape().contains(&0) {
        return Tensor::zeros(call.problem.row_shape(), (&normalizer.device(), normalizer.dtype()));
    }
    let [max, log_sum] = [0, 1].map(|part| normalizer.clone().narrow(3, part, 1));
    // The kernels' maximum passes over a NaN, and is zero in a row with no key.
    let max = (max * call.normalizer_units()[0]).mask_where(log_sum.clone().is_nan(), log_sum.clone());
    max.mask_fill(log_sum.equal_elem(f64::INFINITY), f64::NEG_INFINITY).squeeze_dim(3)
}

impl Fused<'_> {
    /// Also starts to compile the kernels of both passes.
    fn start<const Q: usize, const K: usize>(
        self,
        q: Tensor<Q>,
        [k, v]: [Tensor<K>; 2],
    ) -> (Arc<Call>, Inputs<DispatchTensor>, [Compiling; 2]) {
        let Self { checked, plan, tables, placement } = self;
        let shares = plan.shares_prefixes();
        let outlines = Outlines::new(&checked, placement, shares, (&q, [&k, &v]), &q.device());
        let Checked { problem, program, is_backward } = checked;
        let captures = program.captures.iter().map(|capture| capture.tensor.clone()).collect();
        let operands = [q.into_dispatch(), k.into_dispatch(), v.into_dispatch()];
        let [schedules, prefix_schedules] = match placement.shared.as_ref().filter(|_| shares) {
            Some(shared) => shared.schedules.clone().map(Some),
            None => [placement.schedules.clone(), None],
        };
        let (rule, params, is_output_foreign) = (program.rule, program.params, is_backward);
        let call =
            Arc::new(Call { problem, rule, params, plan, tables, schedules, prefix_schedules, is_output_foreign });
        let kernels = outlines.compile(&call);
        (call, placement.inputs(shares, operands, captures, |tensor| tensor), kernels)
    }

    /// The output, and the `extra` value of each row.
    pub fn attend<const Q: usize, const K: usize>(
        self,
        q: Tensor<Q>,
        keys: [Tensor<K>; 2],
        extra: Option<Extra>,
    ) -> (Tensor<Q>, Option<Tensor<3>>) {
        let (call, inputs, [forward, backward]) = self.start(q, keys);
        let context =
            inputs.iter().fold(DispatchAutodiffContext::Disabled, |context, tensor| context.merge(tensor.autodiff));
        forward.wait();
        let inputs = inputs.map(|tensor| unwrap(tensor.kind));

        let ([out, lse], normalizer) = match context {
            DispatchAutodiffContext::Disabled if extra.is_none() => {
                return (plain(Cube::attend_for_output(&call, inputs.map(Operand::into_plain))), None);
            }
            DispatchAutodiffContext::Disabled => {
                let Outputs { out, lse, normalizer } = Cube::attend(&call, inputs.map(Operand::into_plain));
                ([out, lse].map(|tensor| DispatchTensorKind::Cube(BackendTensor::Float(tensor))), normalizer)
            }
            DispatchAutodiffContext::Enabled(strategy) => {
                let attend = match strategy {
                    GradientCheckpointingStrategy::Disabled => autodiff::attend::<Cube, NoCheckpointing>,
                    GradientCheckpointingStrategy::Balanced => autodiff::attend::<Cube, BalancedCheckpointing>,
                };
                let (results, normalizer) = attend(call.clone(), inputs, backward);
                let graphed = |tensor| DispatchTensorKind::Cube(BackendTensor::Autodiff(tensor));
                (results.map(|tensor| DispatchTensorKind::Autodiff(Box::new(graphed(tensor)))), normalizer)
            }
        };
        let wrap = |kind| DispatchTensor { kind, autodiff: context };
        let extra = extra.map(|extra| match extra {
            Extra::Lse => Tensor::from_dispatch(wrap(lse)),
            Extra::MaxScore => max_scores(&call, plain(normalizer)),
        });
        (Tensor::from_dispatch(wrap(out)), extra)
    }

    /// The gradients of q, k and v, from an output and a log-sum-exp that no call has saved. No tensor has autodiff or
    /// is empty.
    pub fn backward(
        self,
        [q, k, v]: [Tensor<4>; 3],
        out: Tensor<4>,
        lse: Tensor<3>,
        out_gradient: Tensor<4>,
    ) -> [Tensor<4>; 3] {
        let lse = lse.cast(real_dtype(q.dtype()));
        let (call, inputs, [_, backward]) = self.start(q, [k, v]);
        // A rule's scores may be huge, as under an additive mask, and only the maximum is subtracted from them exactly.
        // Without a rule the maximum is a product, which a scale of zero would not let us find.
        let (is_empty, zeros) = (lse.clone().equal_elem(f64::NEG_INFINITY), lse.zeros_like());
        let (max, log_sum) = match call.rule.score {
            Some(_) => (lse.clone().mask_fill(is_empty.clone(), 0.0), zeros),
            None => (zeros, lse.clone() * call.normalizer_units()[1]),
        };
        let log_sum = log_sum.mask_fill(is_empty, f64::INFINITY);
        // The kernels read it as flat memory, and Burn may pad the rows of any other shape.
        let normalizer: Tensor<1> = Tensor::stack::<4>(vec![max, log_sum], 3).flatten(0, 3);
        let saved =
            Outputs { out: out.into_dispatch(), lse: lse.into_dispatch(), normalizer: normalizer.into_dispatch() };
        let incoming = Incoming { out: primitive(out_gradient.into_dispatch()), lse: None };
        backward.wait();
        let Gradients { q, k, v, .. } =
            Cube::attend_backward(&call, inputs.map(primitive), saved.map(primitive), incoming, &[]);
        [q, k, v].map(plain)
    }
}

/// Whether the kernels of norms and rotations run on `device`. WebGPU's may have too few bindings for them.
pub(crate) fn takes_layer_kernels(device: &burn::tensor::Device) -> bool {
    matches!(crate::plan::hardware(device), Ok(Some(hardware)) if hardware.is_nvrtc || hardware.is_cpu)
}

/// The tensor under any autodiff.
fn primitive(tensor: DispatchTensor) -> FloatTensor<Cube> {
    unwrap(tensor.kind).into_plain()
}

/// Writes `new` keys and any values into the memory of `pools`, which have no autodiff. They come back under new names, so
/// that under fusion whatever reads them later depends on this. If there is one pool more, it has the scales of an FP8 cache.
pub(crate) fn append<const D: usize>(
    pools: Vec<Tensor<4>>,
    new: Vec<Tensor<D>>,
    places: DispatchTensor,
) -> Vec<Tensor<4>> {
    let (count, sides, outputs) =
        (pools.len(), new.len(), pools.iter().map(|pool| (pool.shape(), pool.dtype())).collect());
    let inputs =
        pools.into_iter().map(Tensor::into_dispatch).chain(new.into_iter().map(Tensor::into_dispatch)).chain([places]);
    let operation = custom::Operation::new("flash_attention_append", outputs, move |client, inputs| {
        let mut inputs: Vec<_> = inputs.into_iter().map(cube::lower).map(cube::as_batch).collect();
        let (pools, new, places) = (&inputs[..sides], &inputs[count..count + sides], &inputs[count + sides]);
        match inputs[sides..count].first() {
            Some(scales) => kernels::append_fp8(client, pools, scales, new, places),
            None => kernels::append(client, pools, new, places),
        }
        inputs.truncate(count);
        inputs
    });
    operation.run(inputs.map(primitive)).map(plain).collect()
}

pub(crate) fn overwrite(target: DispatchTensor, source: DispatchTensor) -> Result<(), Refusal> {
    let [target, source] = [target, source].map(|tensor| unwrap(tensor.kind).plain());
    Cube::overwrite(target, source)
}
