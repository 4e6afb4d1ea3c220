//! Attention in plain Burn ops, for any backend.

mod evaluator;
mod score_rule;
mod sequences;
mod softmax;
mod unroll;

pub(crate) use evaluator::Evaluator;
pub(crate) use unroll::unrolled;

use crate::{
    calls::Extra,
    check::{Checked, real_dtype},
    placement::Placement,
    rule::Program,
};
use burn::{
    backend::TensorMetadata,
    tensor::{Bool, DType, Device, Int, Tensor, TensorData},
};
use burn_flash_attention_kernels::{Problem, Sequences};
use evaluator::Origin;
use softmax::{max_scores, softmax, softmax_of_products};

/// The output, and the `extra` value of each row.
pub(crate) fn attend(
    checked: &Checked,
    placement: &Placement,
    inputs: [Tensor<4>; 3],
    extra: Extra,
) -> (Tensor<4>, Tensor<3>) {
    let (problem, program) = (&checked.problem, &unrolled(&checked.program));
    let [q, k, v] = inputs;
    let is_wider = v.dims()[3] > problem.value_size && !problem.is_empty() && placement.fp8.is_none();
    let inputs = [q, k, if is_wider { v.narrow(3, 0, problem.value_size) } else { v }];
    match &placement.sequences {
        Sequences::Dense => attend_batch(problem, program, Origin::default(), inputs, extra),
        _ => sequences::attend_each(problem, program, placement, inputs, extra),
    }
}

/// The weights of the queries `rows` of a batch.
pub(crate) fn weights(checked: &Checked, q: Tensor<4>, k: Tensor<4>, rows: &[i32]) -> Tensor<4> {
    let (problem, program, device) = (&checked.problem, &unrolled(&checked.program), q.device());
    let (Problem { batch, heads, queries, keys, .. }, real) = (*problem, real_dtype(q.dtype()));
    if problem.is_empty() || rows.is_empty() {
        return Tensor::zeros([batch, heads, rows.len(), keys], (&device, real));
    }
    let rows = Tensor::<1, Int>::from_data(TensorData::new(rows.to_vec(), [rows.len()]), (&device, DType::I32));
    let mut rule = Evaluator::new(program, [batch, heads, queries, keys], 0..queries, real, &device);
    rule.chosen_queries = Some(rows.clone());
    weigh(problem, &mut rule, q.cast(real).select(2, rows), k.cast(real), Extra::Lse).0
}

/// The gradients of q, k and v for one shard of the keys. None of the tensors has autodiff, or is empty.
pub(crate) fn backward_shard(
    checked: &Checked,
    inputs: [Tensor<4>; 3],
    out: Tensor<4>,
    lse: Tensor<3>,
    out_gradient: Tensor<4>,
) -> [Tensor<4>; 3] {
    let (dtype, real) = (out.dtype(), real_dtype(out.dtype()));
    // Burn mixes no two strategies, and the rule's tensors may have one.
    let mut devices = checked.program.captures.iter().map(|capture| Device::new(capture.tensor.device()));
    let strategy = devices.find_map(|device| device.gradient_checkpointing_strategy());
    let leaf =
        |input: Tensor<4>| strategy.into_iter().fold(input.autodiff(), Tensor::with_gradient_checkpointing_strategy);
    let leaves = inputs.map(|input| leaf(input.cast(real)).require_grad());
    let (own_out, own_lse) = attend(checked, &Placement::DENSE, leaves.clone(), Extra::Lse);
    // The merged output moves with this shard's by the shard's share of the row, and with that share by their difference.
    let (lse, own_lse) = (lse.cast(real).unsqueeze_dim::<4>(3), own_lse.unsqueeze_dim::<4>(3));
    let is_empty = lse.clone().equal_elem(f64::NEG_INFINITY);
    let out_gradient = out_gradient.cast(real).mask_fill(is_empty.clone().expand(out.dims()), 0.0);
    let share = (own_lse - lse.mask_fill(is_empty, 0.0)).exp();
    let gradients = (share * (own_out - out.cast(real)) * out_gradient).sum().backward();
    leaves.map(|leaf| leaf.grad(&gradients).expect("every input is joined to the output").cast(dtype))
}

fn attend_batch(
    problem: &Problem,
    program: &Program,
    origin: Origin,
    [q, k, v]: [Tensor<4>; 3],
    extra: Extra,
) -> (Tensor<4>, Tensor<3>) {
    let Problem { batch, heads, queries, keys, .. } = *problem;
    let (dtype, device) = (q.dtype(), q.device());
    let real = real_dtype(dtype);
    let [q, k, v] = [q, k, v].map(|input| input.cast(real));
    let mut rule = Evaluator::new(program, [batch, heads, queries, keys], 0..queries, real, &device);
    rule.origin = origin;
    if problem.is_empty() {
        let has_sinks = extra == Extra::Lse && !problem.row_shape().contains(&0);
        let sinks = program.rule.sink.filter(|_| has_sinks).map(|sink| rule.float(sink));
        let (out, rows) = without_pairs(problem, [q, k, v], sinks);
        return (out.cast(dtype), if extra == Extra::Lse { rows } else { rows.without_autodiff() });
    }
    let (weights, rows) = weigh(problem, &mut rule, q, k, extra);
    let out = grouped(problem, weights).matmul(readable(&mut rule, v)).reshape(problem.output_shape());
    (out.cast(dtype), rows)
}

/// The query heads of one key head as one tall matrix, so that k and v are not repeated.
fn grouped(problem: &Problem, by_head: Tensor<4>) -> Tensor<4> {
    let [batch, heads, rows, width] = by_head.dims();
    by_head.reshape([batch, problem.key_heads, heads / problem.key_heads * rows, width])
}

/// k or v, with zeros past the key limit.
fn readable(rule: &mut Evaluator<'_>, keys: Tensor<4>) -> Tensor<4> {
    let Some(limit) = rule.program.rule.key_limit else { return keys };
    keys.clone().mask_fill(rule.before(limit).bool_not().swap_dims(2, 3).expand(keys.dims()), 0.0)
}

/// The weights of the rows of q, which are the evaluator's queries, and the `extra` value of each.
fn weigh(
    problem: &Problem,
    rule: &mut Evaluator<'_>,
    q: Tensor<4>,
    k: Tensor<4>,
    extra: Extra,
) -> (Tensor<4>, Tensor<3>) {
    let (expressions, shape) = (&rule.program.rule, [problem.batch, problem.heads, q.dims()[2], problem.keys]);
    let mut visible = rule.in_band(problem.band);
    if let Some(limit) = expressions.key_limit {
        visible = both(visible, rule.before(limit), shape);
    }
    if let Some(keep) = expressions.keep {
        visible = both(visible, rule.condition(keep), shape);
    }
    let (hidden, sinks) = (visible.bool_not().expand(shape), expressions.sink.map(|sink| rule.float(sink)));

    let products = grouped(problem, q).matmul(readable(rule, k).transpose()).reshape(shape);
    let scaled = || products.clone() * problem.scale;
    let scores = expressions.score.map(|score| rule.rewrite(score, scaled(), hidden.clone()).expand(shape));
    let max_scores =
        (extra == Extra::MaxScore).then(|| max_scores(scores.clone().unwrap_or_else(scaled), hidden.clone()));
    let (mut weights, lse) = match scores {
        Some(scores) => softmax(scores, hidden, sinks),
        None => softmax_of_products(products, problem.scale, hidden, sinks),
    };
    if let Some(retain) = expressions.retain {
        weights = weights.mask_fill(rule.condition(retain).bool_not().expand(shape), 0.0) * problem.survivor_scale;
    }
    (weights, max_scores.unwrap_or(lse))
}

fn both(a: Tensor<4, Bool>, b: Tensor<4, Bool>, shape: [usize; 4]) -> Tensor<4, Bool> {
    a.expand(shape).bool_and(b.expand(shape))
}

/// The results where there is no score to compute, still joined to the inputs for their gradients.
fn without_pairs(problem: &Problem, inputs: [Tensor<4>; 3], sinks: Option<Tensor<4>>) -> (Tensor<4>, Tensor<3>) {
    let zeroed = inputs.map(|input| {
        let everywhere = Tensor::<4, Bool>::full(input.dims(), true, &input.device());
        input.mask_fill(everywhere, 0.0).sum().reshape([1, 1, 1, 1])
    });
    let zero = zeroed.into_iter().reduce(Tensor::add).expect("there are three inputs");
    let lse = match sinks {
        Some(sinks) => sinks.clone().mask_fill(sinks.equal_elem(f64::NEG_INFINITY), f64::NEG_INFINITY) + zero.clone(),
        None => zero.clone() + f64::NEG_INFINITY,
    };
    let [batch, heads, queries] = problem.row_shape();
    // `expand` refuses a size of zero, which a sum broadcasts to.
    let spread =
        |values: Tensor<4>, shape: [usize; 4]| Tensor::<4>::zeros(shape, (&values.device(), values.dtype())) + values;
    (spread(zero, problem.output_shape()), spread(lse, [batch, heads, queries, 1]).squeeze_dim(3))
}
