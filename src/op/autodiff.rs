//! The autodiff side.
//!
//! A node of Burn's graph has one output, and the op has two. The output owns the node. The
//! log-sum-exp is its child, whose backward step runs first and leaves its gradient for the parent.

use super::{FusedAttention, Operand};
use crate::rule::MAX_CAPTURES;
use burn::backend::{
    Autodiff, AutodiffBackend, TensorMetadata,
    autodiff::{
        NodeId,
        checkpoint::{base::Checkpointer, strategy::CheckpointStrategy},
        grads::Gradients,
        ops::{Backward, Ops, OpsKind},
    },
    tensor::FloatTensor,
};
use burn::tensor::{DType, Shape};
use burn_flash_attention_kernels::{Call, Compiling, Incoming, Inputs, Outputs, Sequences};
use std::sync::{Arc, Mutex, PoisonError};

/// q, k, v, and a place for each capture.
const PARENTS: usize = 3 + MAX_CAPTURES;

type Graphed<B> = FloatTensor<Autodiff<B>>;

/// Carries the gradient of the log-sum-exp from its node to the output's.
type Handover<B> = Arc<Mutex<Option<FloatTensor<B>>>>;

#[derive(Debug, Clone)]
struct Saved<B: FusedAttention> {
    call: Arc<Call>,
    kernels: Compiling,
    /// Gradient checkpointing may drop q, k and v, and compute them again.
    qkv: [NodeId; 3],
    captures: Vec<FloatTensor<B>>,
    sequences: Sequences<FloatTensor<B>>,
    outputs: Outputs<FloatTensor<B>>,
    lse_gradient: Handover<B>,
}

#[derive(Debug)]
struct OutputStep;

impl<B: FusedAttention> Backward<B, PARENTS> for OutputStep {
    type State = Saved<B>;

    fn backward(self, ops: Ops<Saved<B>, PARENTS>, grads: &mut Gradients, checkpointer: &mut Checkpointer) {
        let Saved { call, kernels, qkv, captures, sequences, outputs, lse_gradient } = ops.state;
        kernels.wait();
        let [q, k, v] = qkv.map(|node| checkpointer.retrieve_node_output::<FloatTensor<B>>(node));
        let lse = lse_gradient.lock().unwrap_or_else(PoisonError::into_inner).take();
        // The kernels read these by address, so they must have the types of what they belong to.
        let out = B::float_cast(grads.consume::<B>(&ops.node), outputs.out.dtype().into());
        // The seed of dropout may come after the last place.
        let is_learned = |capture: &usize| ops.parents.get(3 + capture).is_some_and(Option::is_some);
        let learned: Vec<usize> = (0..captures.len()).filter(is_learned).collect();
        let dtypes: Vec<DType> = learned.iter().map(|&capture| captures[capture].dtype()).collect();

        let gradients = B::attend_backward(
            &call,
            Inputs { q, k, v, captures, sequences, scales: None, prefixes: None },
            outputs,
            Incoming { out, lse },
            &learned,
        );
        let of_captures =
            gradients.captures.into_iter().zip(dtypes).map(|(sums, dtype)| B::float_cast(sums, dtype.into()));
        let places = [0, 1, 2].into_iter().chain(learned.iter().map(|capture| 3 + capture));
        for (place, gradient) in places.zip([gradients.q, gradients.k, gradients.v].into_iter().chain(of_captures)) {
            if let Some(parent) = &ops.parents[place] {
                grads.register::<B>(parent.id, gradient);
            }
        }
    }
}

#[derive(Debug)]
struct LseStep;

impl<B: FusedAttention> Backward<B, 1> for LseStep {
    /// With the shape and type of the output.
    type State = (Handover<B>, Shape, DType);

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (handover, shape, dtype) = ops.state;
        let gradient = grads.consume::<B>(&ops.node);
        // The output's step expects a gradient, even if the loss uses only the log-sum-exp.
        if let [Some(output)] = ops.parents {
            grads.register::<B>(output.id, B::float_zeros(shape, &gradient.device(), dtype.into()));
        }
        *handover.lock().unwrap_or_else(PoisonError::into_inner) = Some(gradient);
    }
}

/// The output and the log-sum-exp, and then the normalizer. `kernels` are those of the backward pass.
pub(super) fn attend<B: FusedAttention, C: CheckpointStrategy>(
    call: Arc<Call>,
    inputs: Inputs<Operand<B>>,
    kernels: Compiling,
) -> ([Graphed<B>; 2], FloatTensor<B>) {
    let captures: Vec<_> = inputs.captures.iter().map(Operand::plain).collect();
    let sequences = inputs.sequences.map(|indices| indices.plain());
    let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(Operand::plain);
    let (scales, prefixes) =
        (inputs.scales.map(Operand::into_plain), inputs.prefixes.map(|all| all.map(Operand::into_plain)));
    let outputs = B::attend(
        &call,
        Inputs { q, k, v, captures: captures.clone(), sequences: sequences.clone(), scales, prefixes },
    );
    let Outputs { out, lse, normalizer } = outputs.clone();

    let qkv = [inputs.q, inputs.k, inputs.v].map(|input| match input {
        Operand::Graphed(tensor) => tensor,
        Operand::Plain(tensor) => Autodiff::<B, C>::from_inner(tensor),
    });
    let untracked = Autodiff::<B, C>::from_inner(lse.clone());
    let parents = std::array::from_fn(|place| match (qkv.get(place), inputs.captures.get(place.wrapping_sub(3))) {
        (Some(input), _) => input.node(),
        (_, Some(Operand::Graphed(capture))) if call.rule.is_differentiable_in(place - 3) => capture.node(),
        _ => untracked.node(),
    });
    let handover = Handover::<B>::default();
    let out = match Backward::<B, PARENTS>::prepare::<C>(OutputStep, parents).compute_bound().stateful() {
        OpsKind::Tracked(mut node) => {
            let qkv = qkv.each_ref().map(|input| node.checkpoint(input));
            node.finish(Saved { call, kernels, qkv, captures, sequences, outputs, lse_gradient: handover.clone() }, out)
        }
        OpsKind::UnTracked(node) => node.finish(out),
    };
    let lse = match Backward::<B, 1>::prepare::<C>(LseStep, [out.node()]).compute_bound().stateful() {
        OpsKind::Tracked(node) => node.finish((handover, out.shape(), out.dtype()), lse),
        OpsKind::UnTracked(node) => node.finish(lse),
    };
    ([out, lse], normalizer)
}
