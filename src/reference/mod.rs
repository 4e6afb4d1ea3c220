//! Attention in plain Burn ops, for any backend.

mod evaluator;
mod score_rule;
mod sequences;
mod softmax;

pub(crate) use evaluator::Evaluator;

use crate::{
    check::{Checked, real_dtype},
    placement::Placement,
    rule::Program,
};
use burn::tensor::{Bool, Tensor};
use burn_flash_attention_kernels::{Problem, Sequences};
use evaluator::Origin;
use softmax::{softmax, softmax_of_products};

/// The output and the log-sum-exp.
pub(crate) fn attend(checked: &Checked, placement: &Placement, inputs: [Tensor<4>; 3]) -> (Tensor<4>, Tensor<3>) {
    match &placement.sequences {
        Sequences::Dense => attend_batch(&checked.problem, &checked.program, Origin::default(), inputs),
        sequences => sequences::attend_each(checked, sequences, inputs),
    }
}

fn attend_batch(
    problem: &Problem,
    program: &Program,
    origin: Origin,
    [q, k, v]: [Tensor<4>; 3],
) -> (Tensor<4>, Tensor<3>) {
    let Problem { batch, heads, key_heads, queries, keys, head_size, value_size, .. } = *problem;
    let (dtype, device) = (q.dtype(), q.device());
    let real = real_dtype(dtype);
    let (q, mut k, mut v) = (q.cast(real), k.cast(real), v.cast(real));
    let shape = [batch, heads, queries, keys];
    let mut rule = Evaluator::new(program, shape, 0..queries, real, &device);
    rule.origin = origin;
    let has_rows = !problem.row_shape().contains(&0);
    let sinks = program.rule.sink.filter(|_| has_rows).map(|sink| rule.float(sink));
    if problem.is_empty() {
        let (out, lse) = without_pairs(problem, [q, k, v], sinks);
        return (out.cast(dtype), lse);
    }

    let mut visible = rule.in_band(problem.band);
    if let Some(limit) = program.rule.key_limit {
        let exists = rule.before(limit);
        let unread = |width: usize| exists.clone().bool_not().swap_dims(2, 3).expand([batch, key_heads, keys, width]);
        (k, v) = (k.mask_fill(unread(head_size), 0.0), v.mask_fill(unread(value_size), 0.0));
        visible = both(visible, exists, shape);
    }
    if let Some(keep) = program.rule.keep {
        visible = both(visible, rule.condition(keep), shape);
    }
    let hidden = visible.bool_not().expand(shape);

    // The query heads of one key head become one tall matrix, so that k and v are not repeated.
    let grouped = |width: usize| [batch, key_heads, heads / key_heads * queries, width];
    let products = q.reshape(grouped(head_size)).matmul(k.transpose()).reshape(shape);
    let (mut weights, lse) = match program.rule.score {
        Some(score) => {
            softmax(rule.rewrite(score, products * problem.scale, hidden.clone()).expand(shape), hidden, sinks)
        }
        None => softmax_of_products(products, problem.scale, hidden, sinks),
    };
    if let Some(retain) = program.rule.retain {
        weights = weights.mask_fill(rule.condition(retain).bool_not().expand(shape), 0.0) * problem.survivor_scale;
    }
    let out = weights.reshape(grouped(keys)).matmul(v).reshape(problem.output_shape());
    (out.cast(dtype), lse)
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
