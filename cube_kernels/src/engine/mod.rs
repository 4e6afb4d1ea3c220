//! The two passes: allocates their results and hands over to the planned engine.

mod hopper;
mod portable;

use crate::{
    Call, DeviceTensor, Gradients, Incoming, Inputs, Outputs, Problem,
    algorithm::{Job, sum_sink_gradient},
    launch::Launcher,
    plan::{Hardware, Plan},
    rule::{Node, Rule},
};
use cubecl::prelude::Client;
use std::{borrow::Cow, sync::Arc};

/// The tensors of a backward pass.
struct Backward<'a> {
    inputs: &'a Inputs<DeviceTensor>,
    saved: &'a Outputs<DeviceTensor>,
    incoming: &'a Incoming<DeviceTensor>,
    gradients: &'a Gradients<DeviceTensor>,
    /// Where the engine leaves each query's mean weight gradient.
    deltas: &'a DeviceTensor,
}

/// Queues the forward pass. A failed launch shows when a result is read.
pub fn forward(client: &Client, call: &Call, inputs: &Inputs<DeviceTensor>) -> Outputs<DeviceTensor> {
    let call = &*runnable(client, call);
    let problem = &call.problem;
    let outputs = Outputs {
        out: inputs.q.empty_like(client, &problem.output_shape()),
        lse: DeviceTensor::empty(client, &problem.row_shape(), problem.real()),
        normalizer: DeviceTensor::empty(client, &problem.normalizer_shape(), problem.real()),
    };
    if outputs.lse.len() == 0 {
        return outputs;
    }
    let mut launcher = Launcher::new(client, problem.real());
    launcher.address(inputs.iter().chain([&outputs.out, &outputs.normalizer]));
    let job = Job { call, captures: &inputs.captures, gradients: &[] };
    match call.plan {
        Plan::Hopper(plan) => hopper::forward(&mut launcher, job, plan.forward, inputs, &outputs),
        Plan::Portable { plan, .. } => portable::forward(&mut launcher, job, plan, inputs, &outputs),
    }
    hurry(client, problem);
    outputs
}

/// Queues the backward pass. `learned` numbers the captures whose gradients are wanted.
pub fn backward(
    client: &Client,
    call: &Call,
    inputs: &Inputs<DeviceTensor>,
    saved: &Outputs<DeviceTensor>,
    incoming: &Incoming<DeviceTensor>,
    learned: &[usize],
) -> Gradients<DeviceTensor> {
    let call = &*runnable(client, call);
    let problem = &call.problem;
    let mut launcher = Launcher::new(client, problem.real());
    launcher.address(inputs.iter().chain([&saved.out, &saved.normalizer, &incoming.out]).chain(&incoming.lse));
    let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(|input| input.empty_like(client, &input.shape));
    let captures =
        learned.iter().map(|&capture| launcher.zeros(&inputs.captures[capture].shape, problem.real())).collect();
    let gradients = Gradients { q, k, v, captures };
    if saved.lse.len() == 0 {
        launcher.zero(&gradients.k);
        launcher.zero(&gradients.v);
        return gradients;
    }

    let mut by_capture = vec![None; inputs.captures.len()];
    for (&capture, gradient) in learned.iter().zip(&gradients.captures) {
        by_capture[capture] = Some(gradient.clone());
    }
    let job = Job { call, captures: &inputs.captures, gradients: &by_capture };
    let deltas = DeviceTensor::empty(client, &problem.row_shape(), problem.real());
    let tensors = Backward { inputs, saved, incoming, gradients: &gradients, deltas: &deltas };
    match call.plan {
        Plan::Hopper(plan) => hopper::backward(&mut launcher, job, plan.backward, &tensors),
        Plan::Portable { plan, .. } => portable::backward(&mut launcher, job, plan, &tensors),
    }
    if let Some(&Node::Load { capture, .. }) = call.rule.sink.map(|sink| call.rule.graph.node(sink))
        && learned.contains(&capture)
    {
        sum_sink_gradient(&launcher, job, &saved.lse, &deltas);
    }
    hurry(client, problem);
    gradients
}

/// Waits until the queued launches have been handed to the driver, but not for the device.
fn hurry(client: &Client, problem: &Problem) {
    if problem.is_worth_hurrying() {
        // An error here is the device's, and reading any result reports it.
        let _ = client.exclusive(|| ());
    }
}

/// Without keys, a tensor map cannot describe k, and a rule's captures may have no element to read.
fn runnable<'a>(client: &Client, call: &'a Call) -> Cow<'a, Call> {
    if call.problem.keys > 0 {
        return Cow::Borrowed(call);
    }
    let rule = Arc::new(Rule { score: None, keep: None, ..Rule::clone(&call.rule) });
    Cow::Owned(Call { rule, plan: Plan::portable(&call.problem, &Hardware::of(client), None), ..call.clone() })
}
