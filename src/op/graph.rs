//! Giving a [custom operation](super::custom) its place in the autodiff graph.
//!
//! A node of Burn's graph has one output. So the outputs of an operation that has several are children of its node. Their
//! steps run first, and leave their gradients for it.

use super::{Operand, unwrap};
use burn::{
    backend::{
        Autodiff, AutodiffBackend, BackendTensor, Cube, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind,
        autodiff::{
            NodeId,
            checkpoint::{
                base::Checkpointer,
                strategy::{BalancedCheckpointing, CheckpointStrategy, NoCheckpointing},
            },
            grads::Gradients,
            ops::{Backward, Ops, OpsKind},
        },
        tensor::FloatTensor,
    },
    tensor::GradientCheckpointingStrategy,
};
use std::{
    array,
    fmt::Debug,
    mem,
    sync::{Arc, Mutex, PoisonError},
};

pub(super) type Primitive = FloatTensor<Cube>;

/// The backward pass of an operation that has `N` inputs, of which any may be absent.
pub(super) trait Derivative<const N: usize>: Debug + Clone + Send + 'static {
    /// The inputs that it needs, to give the gradients that are `wanted`.
    fn needs(&self, wanted: [bool; N]) -> [bool; N];

    /// `incoming` has the gradient of each output that the loss depends on, which is at least one.
    fn backward(
        self,
        needed: [Option<Primitive>; N],
        incoming: Vec<Option<Primitive>>,
        wanted: [bool; N],
    ) -> [Option<Primitive>; N];
}

/// The gradients of several outputs, on their way to the operation's node.
type Handover = Arc<Mutex<Vec<Option<Primitive>>>>;

#[derive(Debug)]
struct OperationStep<D>(D, Option<Handover>);

impl<const N: usize, D: Derivative<N>> Backward<Cube, N> for OperationStep<D> {
    /// Gradient checkpointing may drop the inputs, and compute them again.
    type State = [Option<NodeId>; N];

    fn backward(self, ops: Ops<Self::State, N>, grads: &mut Gradients, checkpointer: &mut Checkpointer) {
        let own = grads.consume::<Cube>(&ops.node);
        let incoming =
            self.1.map_or(vec![Some(own)], |left| mem::take(&mut left.lock().unwrap_or_else(PoisonError::into_inner)));
        let needed = ops.state.map(|input| input.map(|node| checkpointer.retrieve_node_output::<Primitive>(node)));
        let gradients = self.0.backward(needed, incoming, ops.parents.each_ref().map(Option::is_some));
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let (Some(parent), Some(gradient)) = (parent, gradient) {
                grads.register::<Cube>(parent.id, gradient);
            }
        }
    }
}

#[derive(Debug)]
struct OutputStep;

impl Backward<Cube, 1> for OutputStep {
    /// With the output's number.
    type State = (Handover, usize);

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (gradient, mut left) =
            (grads.consume::<Cube>(&ops.node), ops.state.0.lock().unwrap_or_else(PoisonError::into_inner));
        // The operation's step expects a gradient, and ignores it. A second would be added to the first.
        if let ([Some(operation)], true) = (ops.parents, left.iter().all(Option::is_none)) {
            grads.register::<Cube>(operation.id, gradient.clone());
        }
        left[ops.state.1] = Some(gradient);
    }
}

fn add_nodes<const N: usize, C: CheckpointStrategy>(
    inputs: [Option<DispatchTensor>; N],
    outputs: Vec<Primitive>,
    derivative: impl Derivative<N>,
) -> Vec<FloatTensor<Autodiff<Cube>>> {
    let untracked = Autodiff::<Cube, C>::from_inner(outputs[0].clone());
    let inputs = inputs.map(|input| match input.map(|input| unwrap(input.kind)) {
        Some(Operand::Graphed(tensor)) => tensor,
        Some(Operand::Plain(tensor)) => Autodiff::<Cube, C>::from_inner(tensor),
        None => untracked.clone(),
    });
    let needs = derivative.needs(inputs.each_ref().map(|input| input.is_tracked()));
    let handover = (outputs.len() > 1).then(|| Arc::new(Mutex::new(vec![None; outputs.len()])));
    let step = OperationStep(derivative, handover.clone());
    let operation = match step.prepare::<C>(inputs.each_ref().map(|input| input.node())).compute_bound().stateful() {
        OpsKind::Tracked(mut node) => {
            let needed = array::from_fn(|input| needs[input].then(|| node.checkpoint(&inputs[input])));
            node.finish(needed, outputs[0].clone())
        }
        OpsKind::UnTracked(node) => node.finish(outputs[0].clone()),
    };
    let Some(handover) = handover else { return vec![operation] };
    let child = |(number, output)| match OutputStep.prepare::<C>([operation.node()]).compute_bound().stateful() {
        OpsKind::Tracked(node) => node.finish((handover.clone(), number), output),
        OpsKind::UnTracked(node) => node.finish(output),
    };
    outputs.into_iter().enumerate().map(child).collect()
}

/// The `outputs` of an operation, with autodiff if any of its `inputs` has it.
pub(super) fn tracked<const N: usize>(
    inputs: [Option<DispatchTensor>; N],
    outputs: Vec<Primitive>,
    derivative: impl Derivative<N>,
) -> impl Iterator<Item = DispatchTensor> {
    let autodiff =
        inputs.iter().flatten().fold(DispatchAutodiffContext::Disabled, |context, input| context.merge(input.autodiff));
    let graphed =
        |tensor| DispatchTensorKind::Autodiff(Box::new(DispatchTensorKind::Cube(BackendTensor::Autodiff(tensor))));
    let kinds: Vec<_> = match autodiff {
        DispatchAutodiffContext::Disabled => {
            outputs.into_iter().map(BackendTensor::Float).map(DispatchTensorKind::Cube).collect()
        }
        DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Disabled) => {
            add_nodes::<N, NoCheckpointing>(inputs, outputs, derivative).into_iter().map(graphed).collect()
        }
        DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Balanced) => {
            add_nodes::<N, BalancedCheckpointing>(inputs, outputs, derivative).into_iter().map(graphed).collect()
        }
    };
    kinds.into_iter().map(move |kind| DispatchTensor { kind, autodiff })
}
