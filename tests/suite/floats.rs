//! Floats in rules, against Rust's own: roundings, NaN and infinities.

use crate::harness::{Array, Case, Learned, Meaning, Target};
use burn::tensor::{DType, Tensor, TensorData};
use burn_flash_attention::{
    Attention, Mask, Score, lookup, param,
    rule::{BoolExpr, FloatExpr, IntExpr},
    select,
};

tests! {
    All: mask_rounds_each_product, operations_of_a_mask, operations_of_the_score, functions_at_their_edges,
        log2_can_be_floored, derivative_follows_the_value, root_of_a_product_with_zero, steep_functions_on_the_diagonal,
        clamp_keeps_a_nan;
    Portable: reference_is_exact_on_the_device;
}

const INF: f32 = f32::INFINITY;
const EDGES: [f32; 12] = [f32::NAN, INF, -INF, 0.0, -0.0, 0.1, -0.3, 1.0, 7.0, 1e-20, 3e38, -3e38];

/// How many keys each query sees, by head.
fn seen(target: &Target, attention: Attention, [q, k]: [Array; 2]) -> Vec<usize> {
    let [q, k] = [q, k].map(|array| array.tensor::<4>(&target.plain_device(), DType::F16));
    let (_, lse) = target.forced(attention).scale(1.0).forward_with_lse(q, k.clone(), k.zeros_like());
    Array::of(lse).values.iter().map(|lse| lse.exp().round() as usize).collect()
}

fn zeros(heads: usize, rows: usize) -> Array {
    Array::full(&[1, heads, rows, 8], 0.0)
}

fn tenths() -> Mask {
    Mask::keep(|at| (at.q.float() * 0.1 - at.kv.float() * 0.1).ge(0.0))
}

/// Fused, the difference on the diagonal would be the rounding error of one product.
fn mask_rounds_each_product(target: &Target) {
    let seen = seen(target, Attention::new().mask(tenths()), [zeros(1, 400), zeros(1, 400)]);
    assert_eq!(seen, (1..=400).collect::<Vec<_>>());
}

type Operation = (fn(FloatExpr, FloatExpr) -> FloatExpr, fn(f32, f32) -> f32);

#[allow(clippy::eq_op)] // these are what a compiler might fold
const OPERATIONS: [Operation; 16] = [
    (|a, b| a + b, |a, b| a + b),
    (|a, b| a - b, |a, b| a - b),
    (|a, b| a * b, |a, b| a * b),
    (|a, b| a.min(b), f32::min),
    (|a, b| a.max(b), f32::max),
    (|a, b| b.max(a), |a, b| b.max(a)),
    (|a, b| a.clamp(-0.25, 2.0) + b.clamp(-INF, 1.0), |a, b| a.clamp(-0.25, 2.0) + b.clamp(-INF, 1.0)),
    (|a, _| a * 0.0, |a, _| a * 0.0),
    (|a, _| a - a, |a, _| a - a),
    (|a, b| (a + b) - (b + a), |a, b| (a + b) - (b + a)),
    (|a, _| a * FloatExpr::from(0.5).floor(), |a, _| a * 0.0),
    (|a, b| a.max(f32::NAN) + b.min(INF), |a, b| a + b.min(INF)),
    (
        |a, b| (a.lt(b).float() + a.ge(b).float() * 2.0) + a.ne(b).float() * 4.0,
        |a, b| f32::from(u8::from(a < b) + u8::from(a >= b) * 2 + u8::from(a != b) * 4),
    ),
    (|a, _| 0.0 / a, |a, _| 0.0 / a),
    // A function of the score may differ from these in its last digits.
    (|a, b| a / b, |a, b| a / b),
    (|a, b| a * 0.1 + b * b - a / 3.0, |a, b| a * 0.1 + b * b - a / 3.0),
];

fn is_same(a: FloatExpr, b: FloatExpr) -> BoolExpr {
    a.eq(b) | (a.ne(a) & b.ne(b))
}

/// Whether operation `head` gives Rust's result for `a`, which is the key's value, and for the query's.
fn checker(
    target: &Target,
    operations: &'static [Operation],
    values: [f32; 12],
) -> impl Fn(FloatExpr, [IntExpr; 3]) -> BoolExpr {
    let results =
        operations.iter().flat_map(|&(_, plain)| values.iter().flat_map(move |&b| values.map(|a| plain(a, b))));
    let expected = TensorData::new(results.collect(), [operations.len(), 12, 12]);
    let expected = lookup(Tensor::<3>::from_data(expected, &target.plain_device()));
    let values = lookup(Tensor::<1>::from_data(values, &target.plain_device()));
    move |a, [head, query, key]| {
        let results = operations.iter().map(|(traced, _)| traced(a, values.at(query))).enumerate();
        let own = results.fold(a, |own, (number, result)| select(head.eq(number), result, own));
        is_same(own, expected.at((head, query, key)))
    }
}

fn exact_mask(target: &Target) -> Mask {
    let (check, edges) =
        (checker(target, &OPERATIONS, EDGES), lookup(Tensor::<1>::from_data(EDGES, &target.plain_device())));
    Mask::keep(|at| check(edges.at(at.kv), [at.head, at.q, at.kv]))
}

#[track_caller]
fn assert_all_seen(seen: &[usize], keys: usize) {
    let failed: Vec<_> = (0..seen.len()).filter(|&row| seen[row] != keys).map(|row| (row / keys, row % keys)).collect();
    assert!(failed.is_empty(), "it fails for these operations and second operands: {failed:?}");
}

fn operations_of_a_mask(target: &Target) {
    let heads = OPERATIONS.len();
    assert_all_seen(&seen(target, Attention::new().mask(exact_mask(target)), [zeros(heads, 12), zeros(1, 12)]), 12);
}

/// Burn fuses the reference's operations into kernels of its own.
fn reference_is_exact_on_the_device(target: &Target) {
    let sparsity = |mask: Mask, shape| mask.sparsity(shape, &target.plain_device()).unwrap().visible();
    assert_eq!(sparsity(tenths(), [1, 1, 400, 400]), 401.0 / 800.0);
    assert_eq!(sparsity(exact_mask(target), [1, OPERATIONS.len(), 12, 12]), 1.0);
}

/// Scores that are `values`, one for each key.
fn scores_of(values: &[f32], heads: usize) -> [Array; 2] {
    let first = |value: f32, channel: usize| if channel == 0 { value.into() } else { 0.0 };
    [
        Array::from_fn([1, heads, values.len(), 8], |[.., channel]| first(1.0, channel)),
        Array::from_fn([1, 1, values.len(), 8], |[.., key, channel]| first(values[key], channel)),
    ]
}

fn operations_of_the_score(target: &Target) {
    let values = [f32::NAN, INF, -INF, 0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -4.0, 8.0, 1024.0];
    let operations = &OPERATIONS[..14];
    let check = checker(target, operations, values);
    let score = Score::from_fn(|score, at| select(check(score, [at.head, at.q, at.kv]), 0.0, f64::NEG_INFINITY));
    assert_all_seen(&seen(target, Attention::new().score(score), scores_of(&values, operations.len())), 12);
}

type Function = (fn(FloatExpr) -> FloatExpr, fn(f32) -> f32);

/// Exact or approximate, a function gives NaN and infinities just where Rust's does.
fn functions_at_their_edges(target: &Target) {
    let values = [f32::NAN, INF, -INF, 0.0, -1.0, 1.0, 200.0, -200.0];
    let functions: [Function; 21] = [
        (FloatExpr::exp, f32::exp),
        (FloatExpr::ln, f32::ln),
        (FloatExpr::log2, f32::log2),
        (FloatExpr::sqrt, f32::sqrt),
        (FloatExpr::tanh, f32::tanh),
        (FloatExpr::sin, f32::sin),
        (FloatExpr::cos, f32::cos),
        (FloatExpr::recip, f32::recip),
        (FloatExpr::ceil, f32::ceil),
        (FloatExpr::abs, f32::abs),
        (FloatExpr::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        (|x| x.powf(param(1.5)), |x| x.powf(1.5)),
        (FloatExpr::exp2, f32::exp2),
        (FloatExpr::tan, f32::tan),
        (FloatExpr::atan, f32::atan),
        (FloatExpr::erf, |x| crate::language::erf(x.into()) as f32),
        (FloatExpr::log1p, f32::ln_1p),
        (FloatExpr::expm1, f32::exp_m1),
        (FloatExpr::softplus, |x| if x > 50.0 { x } else { x.exp().ln_1p() }),
        (FloatExpr::sinh, f32::sinh),
        (FloatExpr::cosh, f32::cosh),
    ];
    let expected = functions.map(|(_, plain)| values.map(plain));
    let (expected, loaded) = (
        lookup(Tensor::<2>::from_data(expected, &target.plain_device())),
        lookup(Tensor::<1>::from_data(values, &target.plain_device())),
    );
    let score = Score::from_fn(|score, at| {
        let holds = |x: FloatExpr| {
            let results = functions.iter().map(|(traced, _)| traced(x)).enumerate();
            let own = results.fold(x, |own, (number, result)| select(at.head.eq(number), result, own));
            let expected = expected.at((at.head, at.q));
            is_same(own, expected) | (own / expected - 1.0).abs().lt(1e-3) | (own - expected).abs().lt(1e-3)
        };
        // Each query has a key for the function of the score, and one for the function of a captured value.
        let is_own = at.kv.eq(at.q) & holds(score) | at.kv.eq(at.q ^ 1) & holds(loaded.at(at.q));
        select(is_own, 0.0, f64::NEG_INFINITY)
    });
    let seen = seen(target, Attention::new().score(score), scores_of(&values, functions.len()));
    let failed: Vec<_> = (0..seen.len()).filter(|&row| seen[row] != 2).map(|row| (row / 8, values[row % 8])).collect();
    assert!(failed.is_empty(), "it fails for these functions and arguments: {failed:?}");
}

/// Buckets of distances are made so. A logarithm that is off in its last digit would put a power of two in the wrong one.
fn log2_can_be_floored(target: &Target) {
    let neighbours = (1..=24).flat_map(|bits| [-1, 1].map(|step| ((1 << bits) + step) as f32));
    let values: Vec<f32> = (-30..=30).map(|bits| 2f32.powi(bits)).chain(neighbours).collect();
    let rows = values.iter().flat_map(|&value| [value, value.log2().floor(), value.log2().ceil()]).collect();
    let table = lookup(Tensor::<2>::from_data(TensorData::new(rows, [values.len(), 3]), &target.plain_device()));
    let mask = Mask::keep(|at| {
        let [value, below, above] = [0, 1, 2].map(|column| table.at((at.q, column)));
        value.log2().floor().eq(below) & value.log2().ceil().eq(above)
    });
    let seen = seen(target, Attention::new().mask(mask), [zeros(1, values.len()), zeros(1, 1)]);
    let failed: Vec<_> = values.iter().zip(seen).filter(|&(_, seen)| seen != 1).collect();
    assert!(failed.is_empty(), "it fails for {failed:?}");
}

type Choice = (fn(FloatExpr, FloatExpr) -> FloatExpr, fn(f64, f64) -> f64);

/// The bound is NaN for the keys after the query. It is learned too, whether it is read once or six times.
fn derivative_follows_the_value(target: &Target) {
    let choices: [Choice; 5] = [
        (|score, root| score.max(root - 100.0), |score, root| score.max(root - 100.0)),
        (|score, root| (root - 3.0).max(score), |score, root| (root - 3.0).max(score)),
        (|score, root| score.min(root), f64::min),
        (|score, root| root.min(score), |score, root| root.min(score)),
        (|score, root| score.clamp(-root, root), |score, root| score.max(-root).min(root)),
    ];
    for reads in [1, 6] {
        let gains = Array::random(&[reads], 7).map(|value| value.abs() * 0.02 + 0.01);
        let case = Case::new([1, choices.len(), 70, 16], target.dtype()).learning(gains);
        let build = |learned: &Learned<'_>| {
            let gains = lookup(learned.get::<1>(0));
            Attention::new().score(Score::from_fn(|score, at| {
                let gain = (1..reads).fold(gains.at(0), |sum, read| sum + gains.at(read));
                let root = ((at.distance.float() + 0.5) * gain).sqrt();
                let results = choices.iter().map(|(traced, _)| traced(score, root)).enumerate();
                results.fold(score, |own, (head, result)| select(at.head.eq(head), result, own))
            }))
        };
        let meaning = Meaning::full().scoring(|score, at, read| {
            let gain: f64 = (0..reads as i32).map(|number| read.at(0, &[number])).sum();
            choices[at.head as usize].1(score, ((f64::from(at.distance) + 0.5) * gain).sqrt())
        });
        case.verify_learned(target, build, &meaning);
    }
}

/// On the diagonal the root's slope is infinite, and the weights do not move its argument.
fn root_of_a_product_with_zero(target: &Target) {
    for reads in [1, 6] {
        let case = Case::new([1, 2, 70, 16], target.dtype()).learning(Array::full(&[reads], 0.02));
        let build = |learned: &Learned<'_>| {
            let weights = lookup(learned.get::<1>(0));
            Attention::new().score(Score::from_fn(|score, at| {
                let weight = (1..reads).fold(weights.at(0), |sum, read| sum + weights.at(read));
                let [plain, bounded] = [weight, weight.max(1e-3)].map(|own| (own * at.distance.abs().float()).sqrt());
                score - select(at.head.eq(0), plain, bounded)
            }))
        };
        let meaning = Meaning::full().scoring(|score, at, read| {
            let weight: f64 = (0..reads as i32).map(|number| read.at(0, &[number])).sum();
            score - (weight * f64::from(at.distance.abs())).sqrt()
        });
        case.verify_learned(target, build, &meaning);
    }
}

type OfPair = (fn(FloatExpr, FloatExpr, FloatExpr) -> FloatExpr, fn(f64, f64, f64) -> f64);

/// Each rule takes the distance, a learned number, and the difference of two learned places. On the diagonal, an
/// infinite slope meets one of zero.
fn steep_functions_on_the_diagonal(target: &Target) {
    let rules: [OfPair; 4] = [
        (|distance, own, _| distance.powf(own), |distance, own, _| distance.powf(own)),
        (|distance, own, _| (distance / own).sqrt(), |distance, own, _| (distance / own).sqrt()),
        (|_, _, gap| gap.abs().sqrt(), |_, _, gap| gap.abs().sqrt()),
        (|_, _, gap| gap.powf(2.0).sqrt(), |_, _, gap| gap.abs()),
    ];
    let places = Array::from_fn([70], |[token]| token as f64 / 8.0);
    let case = Case::new([1, rules.len(), 70, 16], target.dtype()).learning(Array::full(&[1], 0.8)).learning(places);
    let build = |learned: &Learned<'_>| {
        let [own, places] = [0, 1].map(|number| lookup(learned.get::<1>(number)));
        Attention::new().score(Score::from_fn(|score, at| {
            let (distance, gap) = (at.distance.abs().float(), places.at(at.q) - places.at(at.kv));
            let results = rules.iter().map(|(traced, _)| score - traced(distance, own.at(0), gap)).enumerate();
            results.fold(score, |own, (head, result)| select(at.head.eq(head), result, own))
        }))
    };
    let meaning = Meaning::full().scoring(|score, at, read| {
        let gap = read.at(1, &[at.q]) - read.at(1, &[at.kv]);
        score - rules[at.head as usize].1(at.distance.abs().into(), read.at(0, &[0]), gap)
    });
    case.verify_learned(target, build, &meaning);
}

fn clamp_keeps_a_nan(target: &Target) {
    let mut case = Case::new([1, 1, 70, 16], target.dtype());
    case.q.part_mut(&[0, 0, 33])[5] = f64::NAN;
    let out = case.run(target, &Attention::new().score(Score::from_fn(|score, _| score.clamp(-30.0, 30.0)))).out;
    for row in 0..70 {
        assert!(out.part(&[0, 0, row]).iter().all(|value| value.is_nan() == (row == 33)), "row {row}");
    }
}
