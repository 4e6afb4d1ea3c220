//! The fused op as a backend extension.
//!
//! A call has a varying number of tensors, which `#[backend_extension]` cannot route, so each side
//! is written out: dispatch here, then autodiff, fusion and CubeCL.

mod ahead;
mod autodiff;
mod cube;
mod fusion;

pub(crate) use ahead::Outlines;

use crate::{check::Checked, placement::Placement};
use burn::{
    backend::{
        Autodiff, Backend, BackendTensor, Cube, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind,
        autodiff::checkpoint::strategy::{BalancedCheckpointing, NoCheckpointing},
        tensor::FloatTensor,
    },
    tensor::{GradientCheckpointingStrategy, Tensor},
};
use burn_flash_attention_kernels::{Call, Gradients, Incoming, Inputs, Outputs, Refusal, TableCache, plan::Plan};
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

    /// Writes `new` keys and values into the memory of `pools`, and gives tensors of that memory.
    fn append(
        pools: [FloatTensor<Self>; 2],
        new: [FloatTensor<Self>; 2],
        places: FloatTensor<Self>,
    ) -> [FloatTensor<Self>; 2];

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

/// The output, and the log-sum-exp if it is wanted.
pub(crate) fn attend<const Q: usize, const K: usize>(
    checked: Checked,
    plan: Plan,
    tables: Arc<TableCache>,
    placement: &Placement,
    q: Tensor<Q>,
    [k, v]: [Tensor<K>; 2],
    wants_lse: bool,
) -> (Tensor<Q>, Option<Tensor<3>>) {
    let outlines = Outlines::new(&checked, placement, (&q, [&k, &v]), &q.device());
    let Checked { problem, program } = checked;
    let captures = program.captures.iter().map(|capture| capture.tensor.clone()).collect();
    let [q, k, v] = [q.into_dispatch(), k.into_dispatch(), v.into_dispatch()];
    let inputs = Inputs { q, k, v, captures, sequences: placement.sequences.clone() };
    let context =
        inputs.iter().fold(DispatchAutodiffContext::Disabled, |context, tensor| context.merge(tensor.autodiff));
    let call = Arc::new(Call {
        problem,
        rule: program.rule,
        params: program.params,
        plan,
        tables,
        schedules: placement.schedules.clone(),
    });

    let [forward, backward] = outlines.compile(&call);
    forward.wait();
    let inputs = inputs.map(|tensor| unwrap(tensor.kind));

    let wrap = |kind| DispatchTensor { kind, autodiff: context };
    let [out, lse] = match context {
        DispatchAutodiffContext::Disabled if !wants_lse => {
            let out = Cube::attend_for_output(&call, inputs.map(Operand::into_plain));
            return (Tensor::from_dispatch(wrap(DispatchTensorKind::Cube(BackendTensor::Float(out)))), None);
        }
        DispatchAutodiffContext::Disabled => {
            let Outputs { out, lse, .. } = Cube::attend(&call, inputs.map(Operand::into_plain));
            [out, lse].map(|tensor| DispatchTensorKind::Cube(BackendTensor::Float(tensor)))
        }
        DispatchAutodiffContext::Enabled(strategy) => {
            let results = match strategy {
                GradientCheckpointingStrategy::Disabled => {
                    autodiff::attend::<Cube, NoCheckpointing>(call, inputs, backward)
                }
                GradientCheckpointingStrategy::Balanced => {
                    autodiff::attend::<Cube, BalancedCheckpointing>(call, inputs, backward)
                }
            };
            results.map(|tensor| {
                DispatchTensorKind::Autodiff(Box::new(DispatchTensorKind::Cube(BackendTensor::Autodiff(tensor))))
            })
        }
    };
    (Tensor::from_dispatch(wrap(out)), wants_lse.then(|| Tensor::from_dispatch(wrap(lse))))
}

/// The pools have no autodiff.
pub(crate) fn append<const D: usize>(
    pools: [Tensor<4>; 2],
    new: [Tensor<D>; 2],
    places: DispatchTensor,
) -> [Tensor<4>; 2] {
    let plain = |tensor: DispatchTensor| unwrap(tensor.kind).plain();
    let (pools, new) = (pools.map(Tensor::into_dispatch), new.map(Tensor::into_dispatch));
    Cube::append(pools.map(plain), new.map(plain), plain(places)).map(|pool| {
        let kind = DispatchTensorKind::Cube(BackendTensor::Float(pool));
        Tensor::from_dispatch(DispatchTensor { kind, autodiff: DispatchAutodiffContext::Disabled })
    })
}

pub(crate) fn overwrite(target: DispatchTensor, source: DispatchTensor) -> Result<(), Refusal> {
    let [target, source] = [target, source].map(|tensor| unwrap(tensor.kind).plain());
    Cube::overwrite(target, source)
}
