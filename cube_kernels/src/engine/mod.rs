//! The two passes: allocates their results and hands over to the planned engine.

mod ahead;
mod ampere;
mod backward;
mod hopper;
mod portable;
mod tensor_core;

pub use ahead::{Compiling, Outline, compile_ahead};

use crate::{
    Arrangement, Call, DeviceTensor, Gradients, Incoming, Inputs, Outputs,
    algorithm::{Job, refresh_seed, sum_sink_gradient},
    call::Targets,
    launch::Launcher,
    plan::{Engine, Hardware, Plan, Shapes, Summation},
    rule::{Node, Rule},
};
use backward::Backward;
use cubecl::{prelude::Client, server::ProfilingToken};
use cubecl_environment::stream::StreamId;
use cubecl_runtime::client::ProfileWindow;
use std::{borrow::Cow, sync::Arc};

/// Queues the forward pass. A failed launch shows when a result is read.
pub fn forward(client: &Client, call: &Call, inputs: &Inputs<DeviceTensor>) -> Outputs<DeviceTensor> {
    queue(client, call, |launcher| attend_with_totals(launcher, call, inputs))
}

/// As [`forward`], for the output alone.
pub fn forward_for_output(client: &Client, call: &Call, inputs: &Inputs<DeviceTensor>) -> DeviceTensor {
    queue(client, call, |launcher| match call.plan.engine() {
        // It runs on any runtime, so it cannot use `Binding::untouched` for the totals.
        Engine::Portable => attend_with_totals(launcher, call, inputs).out,
        _ => attend(launcher, call, inputs, None),
    })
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
    queue(client, call, |launcher| differentiate(launcher, call, inputs, saved, incoming, learned))
}

/// Queues a `pass`. A long one is sent on to the device's thread at once.
fn queue<T>(client: &Client, call: &Call, pass: impl FnOnce(&mut Launcher<'_>) -> T) -> T {
    let results = pass(&mut Launcher::new(client, call.problem.real()));
    if call.problem.is_worth_hurrying() {
        // CubeCL has no other call that flushes its queue without blocking. No window has this token.
        let token = ProfilingToken { id: u64::MAX };
        client.profile_abandon(ProfileWindow { stream_id: StreamId::current(), token });
    }
    results
}

fn attend_with_totals(
    launcher: &mut Launcher<'_>,
    call: &Call,
    inputs: &Inputs<DeviceTensor>,
) -> Outputs<DeviceTensor> {
    let problem = &call.problem;
    let lse = DeviceTensor::empty(launcher, &problem.row_shape(), problem.real());
    let normalizer = DeviceTensor::empty(launcher, &problem.normalizer_shape(), problem.real());
    Outputs { out: attend(launcher, call, inputs, Some([&lse, &normalizer])), lse, normalizer }
}

fn attend(
    launcher: &mut Launcher<'_>,
    call: &Call,
    inputs: &Inputs<DeviceTensor>,
    totals: Option<[&DeviceTensor; 2]>,
) -> DeviceTensor {
    let call = &*runnable(&launcher.hardware, call);
    let problem = &call.problem;
    let out = inputs.q.empty_like(launcher, &problem.output_shape(), row_multiple(call));
    if problem.row_shape().contains(&0) {
        return out;
    }
    let targets = Targets { out: &out, totals, real: problem.real() };
    launcher.address(inputs.iter().chain([&out]).chain(totals.into_iter().flatten()));
    let job = Job { call, inputs, gradients: &[] };
    refresh_seed(launcher, job);
    match &call.plan.shapes {
        Shapes::Hopper(kernels) => hopper::forward(launcher, job, kernels.forward, targets),
        Shapes::Ampere(kernels) => ampere::forward(launcher, job, kernels.forward, targets),
        Shapes::AmpereCached(tiles) => ampere::cached(launcher, job, *tiles, targets),
        Shapes::AmpereDecode(streams) => ampere::decode(launcher, job, *streams, targets),
        Shapes::Portable(plan) => match problem.arrangement {
            Arrangement::Cached(_) => portable::cached(launcher, job, *plan, targets),
            _ => portable::forward(launcher, job, *plan, targets),
        },
    }
    out
}

fn differentiate(
    launcher: &mut Launcher<'_>,
    call: &Call,
    inputs: &Inputs<DeviceTensor>,
    saved: &Outputs<DeviceTensor>,
    incoming: &Incoming<DeviceTensor>,
    learned: &[usize],
) -> Gradients<DeviceTensor> {
    let call = &*runnable(&launcher.hardware, call);
    let problem = &call.problem;
    launcher.address(inputs.iter().chain([&saved.out, &saved.normalizer, &incoming.out]).chain(&incoming.lse));
    let [q, k, v] =
        [&inputs.q, &inputs.k, &inputs.v].map(|input| input.empty_like(launcher, &input.shape, row_multiple(call)));
    launcher.address([&q, &k, &v]);
    let captures =
        learned.iter().map(|&capture| launcher.zeros(&inputs.captures[capture].shape, problem.real())).collect();
    let gradients = Gradients { q, k, v, captures };
    if saved.lse.len() == 0 {
        launcher.zero(&gradients.k);
        launcher.zero(&gradients.v);
        return gradients;
    }

    let mut by_capture = vec![None; inputs.captures.len()];
    let mut exact = Vec::new();
    for (&capture, gradient) in learned.iter().zip(&gradients.captures) {
        let sums = by_capture[capture].insert(gradient.clone());
        if Summation::of(problem, &call.rule, &launcher.hardware, capture, &gradient.shape) == Ok(Summation::Exact) {
            *sums = launcher.exact_zeros(gradient);
            exact.push((sums.clone(), gradient));
        }
    }
    let job = Job { call, inputs, gradients: &by_capture };
    let deltas = DeviceTensor::empty(launcher, &problem.row_shape(), problem.real());
    let tensors = Backward { inputs, saved, incoming, gradients: &gradients, deltas: &deltas };
    match &call.plan.shapes {
        Shapes::Hopper(kernels) => hopper::backward(launcher, job, &kernels.backward, &tensors),
        Shapes::Ampere(kernels) => ampere::backward(launcher, job, &kernels.backward, &tensors),
        Shapes::AmpereCached(_) | Shapes::AmpereDecode(_) => unreachable!("a cache has no backward pass"),
        Shapes::Portable(plan) => portable::backward(launcher, job, *plan, &tensors),
    }
    if let Some(&Node::Load { capture, .. }) = call.rule.sink.map(|sink| call.rule.graph.node(sink))
        && learned.contains(&capture)
    {
        sum_sink_gradient(launcher, job, &saved.lse, &deltas);
    }
    exact.iter().for_each(|(sums, gradient)| launcher.round_sums(sums, gradient));
    gradients
}

/// The tensor-core engines store whole octets of channels.
fn row_multiple(call: &Call) -> usize {
    if call.plan.engine() == Engine::Portable { 1 } else { tensor_core::OCTET }
}

/// Without keys, a tensor map cannot describe k, and a rule's captures may have no element to read.
fn runnable<'a>(hardware: &Hardware, call: &'a Call) -> Cow<'a, Call> {
    if call.problem.keys > 0 {
        return Cow::Borrowed(call);
    }
    let rule = Arc::new(Rule { score: None, keep: None, retain: None, ..Rule::clone(&call.rule) });
    Cow::Owned(Call { rule, plan: Plan::portable(&call.problem, hardware), ..call.clone() })
}
