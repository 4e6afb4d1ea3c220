//! The two passes: allocates their results and hands over to the planned engine.

use super::{
    arguments::Call,
    plan::{Engine, Shapes},
    summation::Summation,
};
use crate::{
    algorithm::{Targets, may_sum_sink_by_score, refresh_seed, sum_sink_gradient},
    engine::{BackwardTensors, Pass, readable},
    geometry::{Job, Tier},
    launch::{DeviceTensor, Launcher},
    problem::{Gradients, Incoming, Inputs, Outputs, Prefixes, may_hurry},
    rule::{Node, Rule},
    tile::{Format, OCTET},
};
use cubecl::prelude::Client;
use std::sync::Arc;

/// Queues the forward pass. A failed launch shows when a result is read.
pub fn forward(client: &Client, call: &Call, inputs: &Inputs<DeviceTensor>) -> Outputs<DeviceTensor> {
    queue(client, call, |launcher| attend_with_lse(launcher, call, inputs))
}

/// As [`forward`], for the output alone.
pub fn forward_for_output(client: &Client, call: &Call, inputs: &Inputs<DeviceTensor>) -> DeviceTensor {
    queue(client, call, |launcher| match call.plan.engine() {
        // It runs on any runtime, so it cannot use `Binding::untouched` for the log-sum-exp.
        Engine::Portable if inputs.prefixes.is_none() => attend_with_lse(launcher, call, inputs).out,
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

/// Queues a `pass`, and sends it on to the device's thread.
fn queue<T>(client: &Client, call: &Call, pass: impl FnOnce(&Launcher<'_>) -> T) -> T {
    let launcher = Launcher::new(client, call.problem.real());
    let results = pass(&launcher);
    if may_hurry() {
        launcher.hurry();
    }
    results
}

impl Call {
    /// Runs `body` with what its launches start from.
    fn pass<T>(
        &self,
        launcher: &Launcher<'_>,
        inputs: &Inputs<DeviceTensor>,
        gradients: &[Option<DeviceTensor>],
        body: impl FnOnce(Pass<'_>) -> T,
    ) -> T {
        // Without keys, the captures of these expressions may have no element to read.
        let without_pairs = || Arc::new(Rule { score: None, keep: None, retain: None, ..Rule::clone(&self.rule) });
        let rule = &if self.problem.keys > 0 { self.rule.clone() } else { without_pairs() };
        let (problem, rule_params, tier) = (&self.problem, &self.params, Tier::Long(0));
        let job = Job { launcher, problem, rule, rule_params, inputs, gradients, tier, has_closed_softmax: false };
        body(Pass {
            job,
            tables: Some(&self.tables),
            schedules: self.schedules.as_deref(),
            takes_bits: self.plan.engine() != Engine::Portable,
        })
    }

    /// The tensor-core engines store whole octets of channels.
    fn row_multiple(&self) -> usize {
        if self.plan.engine() == Engine::Portable { 1 } else { OCTET }
    }
}

pub(super) fn attend_with_lse(
    launcher: &Launcher<'_>,
    call: &Call,
    inputs: &Inputs<DeviceTensor>,
) -> Outputs<DeviceTensor> {
    let problem = &call.problem;
    let lse = launcher.empty(&problem.row_shape(), problem.real());
    let normalizer = launcher.empty(&problem.normalizer_shape(), problem.real());
    Outputs { out: attend(launcher, call, inputs, Some([&lse, &normalizer])), lse, normalizer }
}

fn attend(
    launcher: &Launcher<'_>,
    call: &Call,
    inputs: &Inputs<DeviceTensor>,
    lse: Option<[&DeviceTensor; 2]>,
) -> DeviceTensor {
    if let Some(prefixes) = &inputs.prefixes {
        return attend_with_prefixes(launcher, call, inputs, prefixes, lse.map(|[lse, _]| lse));
    }
    let out = launcher.empty_like(&inputs.q, &call.problem.output_shape(), call.row_multiple());
    if call.problem.row_shape().contains(&0) {
        return out;
    }
    let targets = Targets { out: &out, row_multiple: call.row_multiple(), log_e: call.normalizer_units()[1], lse };
    launcher.address(inputs.iter().chain([&out]).chain(lse.into_iter().flatten()));
    // The values may be the first channels of a wider tensor, which Burn's own `narrow` would copy.
    let values = call.problem.stored(call.problem.value_size);
    let narrowed = (inputs.v.shape[3] > values).then(|| {
        let mut narrowed = inputs.clone();
        narrowed.v.shape[3] = values;
        narrowed
    });
    call.pass(launcher, narrowed.as_ref().unwrap_or(inputs), &[], |pass| {
        refresh_seed(pass.job);
        match &call.plan.shapes {
            Shapes::TensorCores(kernels) => kernels.forward(pass, targets),
            Shapes::Portable(plan) => plan.forward(pass, targets),
        }
    });
    out
}

/// It writes no merged normalizer, which nothing would read.
fn attend_with_prefixes(
    launcher: &Launcher<'_>,
    call: &Call,
    inputs: &Inputs<DeviceTensor>,
    prefixes: &Prefixes<DeviceTensor>,
    lse: Option<&DeviceTensor>,
) -> DeviceTensor {
    let (own, of_prefixes) = (Inputs { prefixes: None, ..inputs.clone() }, call.of_prefixes(prefixes));
    let q = prefixes.gather(launcher, &inputs.q, of_prefixes.problem.queries);
    let shared =
        attend_with_lse(launcher, &of_prefixes, &Inputs { q, sequences: prefixes.sequences.clone(), ..own.clone() });
    let own = attend_with_lse(launcher, call, &own);
    prefixes.merge(launcher, [&own, &shared], [call, &of_prefixes].map(Call::normalizer_units), lse);
    own.out
}

pub(super) fn differentiate(
    launcher: &Launcher<'_>,
    call: &Call,
    inputs: &Inputs<DeviceTensor>,
    saved: &Outputs<DeviceTensor>,
    incoming: &Incoming<DeviceTensor>,
    learned: &[usize],
) -> Gradients<DeviceTensor> {
    let problem = &call.problem;
    launcher.address(inputs.iter().chain([&saved.out, &saved.normalizer, &incoming.out]).chain(&incoming.lse));
    let like = |x: &DeviceTensor| launcher.empty_like(x, &x.shape, call.row_multiple());
    let q = match &call.plan.shapes {
        Shapes::TensorCores(kernels) if kernels.is_folded() => {
            launcher.empty_padded(&inputs.q.shape, inputs.q.dtype, OCTET)
        }
        _ => like(&inputs.q),
    };
    let [k, v] = [&inputs.k, &inputs.v].map(like);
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
        let (engine, hardware) = (call.plan.engine(), &launcher.hardware);
        if Summation::on(engine, problem, &call.rule, hardware, capture, &gradient.shape) == Summation::Exact {
            *sums = launcher.exact_zeros(gradient);
            exact.push((sums.clone(), gradient));
        }
    }
    let deltas = launcher.empty(&problem.row_shape(), problem.real());
    let must_align = call.is_output_foreign && call.plan.engine() != Engine::Portable;
    let out = if must_align { readable(launcher, &saved.out, Format::of(problem.dtype)) } else { saved.out.clone() };
    let saved = &Outputs { out, ..saved.clone() };
    let is_shard = call.is_output_foreign;
    let tensors = BackwardTensors { saved, incoming, gradients: &gradients, deltas: &deltas, is_shard };
    let has_learned_sink = call.rule.sink.is_some_and(
        |sink| matches!(call.rule.graph.node(sink), Node::Load { capture, .. } if learned.contains(capture)),
    );
    call.pass(launcher, inputs, &by_capture, |pass| {
        let is_by_score = has_learned_sink && may_sum_sink_by_score(problem, &call.rule) && !is_shard;
        let rule = is_by_score.then(|| Arc::new(Rule { sums_sink_by_score: true, ..Rule::clone(pass.job.rule) }));
        let has_closed_softmax = call.rule.sink.is_none() && incoming.lse.is_none() && !is_shard;
        let job = Job { rule: rule.as_ref().unwrap_or(pass.job.rule), has_closed_softmax, ..pass.job };
        let pass = Pass { job, ..pass };
        match &call.plan.shapes {
            Shapes::TensorCores(kernels) => kernels.backward(pass, &tensors),
            Shapes::Portable(plan) => plan.backward(pass, &tensors),
        }
        if has_learned_sink {
            sum_sink_gradient(pass.job, &saved.lse, &deltas, incoming.lse.as_ref());
        }
    });
    exact.iter().for_each(|(sums, gradient)| launcher.round_sums(sums, gradient));
    gradients
}
