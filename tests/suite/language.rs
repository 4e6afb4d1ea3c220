//! Each operation of the rule language, against Rust's own.

use crate::{
    harness::{Array, Case, Learned, Meaning, Target},
    masks::{bools, ints},
};
use burn::tensor::{DType, Int, Tensor, TensorData};
use burn_flash_attention::{
    Attention, Mask, Score, lookup, param,
    rule::{BoolExpr, FloatExpr, IntExpr, Position},
    select,
};

tests! {
    All: integer_operations, comparisons_and_logic, conversions, captures_of_any_type_and_rank, float_functions,
        further_functions, small_arguments_keep_their_digits, detach_stops_a_gradient, branch_not_taken_leaks_nothing;
}

const EDGES: [i32; 12] = [i32::MIN, i32::MIN + 1, -33, -7, -1, 0, 1, 2, 7, 31, 32, i32::MAX];

/// Asserts that `rule` holds at every place of `shape`, where a query then sees all keys.
#[track_caller]
fn assert_holds(target: &Target, [batch, heads, queries, keys]: [usize; 4], rule: impl FnOnce(Position) -> BoolExpr) {
    let zeros = |length| Tensor::<4>::zeros([batch, heads, length, 8], (&target.plain_device(), DType::F16));
    let attention = target.forced(Attention::new().mask(Mask::keep(rule)));
    let seen = Array::of(attention.forward_with_lse(zeros(queries), zeros(keys), zeros(keys)).1).map(f64::exp);
    let failed = seen.values.iter().position(|seen| seen.round() != keys as f64);
    assert!(failed.is_none(), "it fails for head and query {:?}", failed.map(|row| (row / queries, row % queries)));
}

type IntOperation = (fn(IntExpr, IntExpr) -> IntExpr, fn(i32, i32) -> i32);

/// Head `n` checks operation `n`, with its left operand by query and its right by key.
fn assert_operations(target: &Target, operations: &[IntOperation]) {
    let results = operations.iter().flat_map(|&(_, plain)| EDGES.iter().flat_map(move |&a| EDGES.map(|b| plain(a, b))));
    let expected = lookup(ints(&results.collect::<Vec<_>>(), [operations.len(), 12, 12], &target.device));
    let edges = lookup(ints(&EDGES, [12], &target.device));
    // Compilers treat a value that was computed differently from one that was loaded.
    for operand in [|loaded| loaded, |loaded| loaded + param(0)] as [fn(IntExpr) -> IntExpr; 2] {
        assert_holds(target, [1, operations.len(), 12, 12], |at| {
            let [a, b] = [at.q, at.kv].map(|place| operand(edges.at(place)));
            let results = operations.iter().map(|(traced, _)| traced(a, b)).enumerate();
            let own = results.fold(0.into(), |own: IntExpr, (head, result)| select(at.head.eq(head), result, own));
            own.eq(expected.at((at.head, at.q, at.kv)))
        });
    }
}

fn integer_operations(target: &Target) {
    let operations: [IntOperation; 18] = [
        (|a, b| a + b, i32::wrapping_add),
        (|a, b| a - b, i32::wrapping_sub),
        (|a, b| a * b, i32::wrapping_mul),
        (|a, b| a / b, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
        (|a, b| a % b, |a, b| if b == 0 { 0 } else { a.wrapping_rem(b) }),
        (|a, b| a.div_euclid(b), |a, b| if b == 0 { 0 } else { a.wrapping_div_euclid(b) }),
        (|a, b| a.rem_euclid(b), |a, b| if b == 0 { 0 } else { a.wrapping_rem_euclid(b) }),
        (|a, b| a << b, |a, b| a.wrapping_shl(b as u32)),
        (|a, b| a >> b, |a, b| a.wrapping_shr(b as u32)),
        (|a, b| a & b, |a, b| a & b),
        (|a, b| a | b, |a, b| a | b),
        (|a, b| a ^ !b, |a, b| a ^ !b),
        (|a, b| a.min(b), i32::min),
        (|a, b| a.clamp(b, 7), |a, b| a.max(b).min(7)),
        (|a, _| -a, |a, _| a.wrapping_neg()),
        (|a, _| a.abs(), |a, _| a.wrapping_abs()),
        (|a, b| a / 0 + b % 0 + a / -1, |a, _| a.wrapping_neg()),
        (|a, b| a / 4 + b % 4 + 100 / param(0), |a, b| a / 4 + b % 4),
    ];
    assert_operations(target, &operations);
}

fn comparisons_and_logic(target: &Target) {
    let operations: [IntOperation; 9] = [
        (|a, b| a.lt(b).int(), |a, b| (a < b).into()),
        (|a, b| a.le(b).int(), |a, b| (a <= b).into()),
        (|a, b| a.gt(b).int(), |a, b| (a > b).into()),
        (|a, b| a.ge(b).int(), |a, b| (a >= b).into()),
        (|a, b| a.ne(b).int(), |a, b| (a != b).into()),
        (|a, b| (a.lt(0) & !b.lt(0) | a.eq(7)).int(), |a, b| (a < 0 && b >= 0 || a == 7).into()),
        (|a, b| (a.lt(0) ^ b.lt(0)).eq(param(true)).int(), |a, b| ((a < 0) != (b < 0)).into()),
        (|a, b| a.gt(1).select(b.gt(1), param(false)).int(), |a, b| (a > 1 && b > 1).into()),
        (|a, b| a.float().lt(b.float()).float().int(), |a, b| ((a as f32) < b as f32).into()),
    ];
    assert_operations(target, &operations);
}

fn conversions(target: &Target) {
    let values = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 3e9, -3e9, 2147483648.0, 2.7, -2.7, -0.5, 4.0];
    let floats = lookup(Tensor::<1>::from_data(values, &target.device));
    let expected = values.map(|value| [value, value.floor(), value.ceil()].map(|value| value as i32));
    let expected = lookup(ints(expected.as_flattened(), [values.len(), 3], &target.device));
    assert_holds(target, [1, 1, values.len(), 3], |at| {
        let value = floats.at(at.q);
        select(at.kv.eq(0), value, select(at.kv.eq(1), value.floor(), value.ceil()))
            .int()
            .eq(expected.at((at.q, at.kv)))
    });
}

fn captures_of_any_type_and_rank(target: &Target) {
    let device = &target.device;
    let typed = |data: TensorData| {
        let dtype = data.dtype();
        lookup(Tensor::<1, Int>::from_data(data, (device, dtype)))
    };
    let wide = typed([i64::MIN, -5, 1 << 32].into());
    let unsigned = typed([0u32, 5, u32::MAX].into());
    let (small, byte) = (typed([-128i8, 0, 127].into()), typed([0u8, 128, 255].into()));
    let expected = [[i32::MIN, -5, i32::MAX], [0, 5, i32::MAX], [-128, 0, 127], [0, 128, 255]];
    let expected = lookup(ints(expected.as_flattened(), [4, 3], device));
    let flags = lookup(bools(&[true, false, false, false, true, true], [3, 2], device).transpose());
    let deep = lookup(ints(&(0..24).collect::<Vec<_>>(), [2, 1, 2, 2, 3], device));
    assert_holds(target, [2, 2, 2, 3], |at| {
        let are_read = [wide, unsigned, small, byte]
            .iter()
            .enumerate()
            .fold(true.into(), |all: BoolExpr, (row, tensor)| all & tensor.at(at.kv).eq(expected.at((row, at.kv))));
        let is_strided = flags.at((at.q, at.kv)).eq(at.kv.eq(2) | at.q.eq(0) & at.kv.eq(0));
        let is_deep =
            deep.at((at.batch, at.kv - 1, at.head, at.q, at.kv)).eq(at.batch * 12 + at.head * 6 + at.q * 3 + at.kv);
        let is_clamped = expected.at((i32::MIN, i32::MAX)).eq(i32::MAX) & at.q_token.eq(at.q) & at.kv_token.eq(at.kv);
        are_read & is_strided & is_deep & is_clamped
    });
}

type FloatFunction = (fn(FloatExpr, FloatExpr) -> FloatExpr, fn(f64, f64) -> f64);

/// Head `n` applies function `n` to the score and a learned value.
fn verify_functions(target: &Target, functions: &[FloatFunction]) {
    let case =
        Case::cross([1, functions.len(), 40, 16], [1, 70, 16], target.dtype()).learning_random(&[functions.len(), 70]);
    let build = |learned: &Learned<'_>| {
        let table = lookup(learned.get::<2>(0));
        Attention::new().score(Score::from_fn(|score, at| {
            let results = functions.iter().map(|(traced, _)| traced(score, table.at((at.head, at.kv)))).enumerate();
            results.fold(score, |own, (head, result)| select(at.head.eq(head), result, own))
        }))
    };
    let meaning =
        Meaning::full().scoring(|score, at, read| functions[at.head as usize].1(score, read.at(0, &[at.head, at.kv])));
    case.verify_learned(target, build, &meaning);
}

fn float_functions(target: &Target) {
    let sets: [[FloatFunction; 4]; 4] = [
        [
            (|s, t| (s * 0.25).exp() - t, |s, t| (s * 0.25).exp() - t),
            (|s, t| (s * s + 1.0).ln() * t, |s, t| (s * s + 1.0).ln() * t),
            (|s, t| (s * s + t * t + 0.5).sqrt(), |s, t| (s * s + t * t + 0.5).sqrt()),
            (|s, t| (s + t).tanh(), |s, t| (s + t).tanh()),
        ],
        [
            (|s, t| s.sin() + t.cos(), |s, t| s.sin() + t.cos()),
            (|s, t| s.cos() * t.sin(), |s, t| s.cos() * t.sin()),
            (|s, t| s / (t * t + 1.0) + t / (s * s + 1.0), |s, t| s / (t * t + 1.0) + t / (s * s + 1.0)),
            (|s, t| -(s * s + 1.0).recip() * t.floor(), |s, t| -(s * s + 1.0).recip() * t.floor()),
        ],
        [
            (|s, t| (s * s + 1.0).powf(t.tanh() * 0.5), |s, t| (s * s + 1.0).powf(t.tanh() * 0.5)),
            (|s, t| (s * 0.3).powi(3) + (t * t + 1.0).powi(-2), |s, t| (s * 0.3).powi(3) + (t * t + 1.0).powi(-2)),
            (|s, t| (s * 0.4).exp2() + (t * t + 1.0).log2(), |s, t| (s * 0.4).exp2() + (t * t + 1.0).log2()),
            (|s, t| (s * t).sigmoid(), |s, t| 1.0 / (1.0 + (-s * t).exp())),
        ],
        [
            (|s, t| s.abs() - t.abs(), |s, t| s.abs() - t.abs()),
            (|s, t| s.min(t), f64::min),
            (|s, t| s.max(t), f64::max),
            (|s, t| s.clamp(-1.0, t.abs()), |s, t| s.clamp(-1.0, t.abs())),
        ],
    ];
    sets.iter().for_each(|functions| verify_functions(target, functions));
    assert_holds(target, [1; 4], |_| (param(-30f64).sigmoid() * 30f64.exp() - 1.0).abs().lt(1e-5));
}

/// By its series, which has no alternating terms.
pub fn erf(x: f64) -> f64 {
    if x.abs() > 6.0 {
        return x.signum();
    }
    let terms = (1..200).scan(x, |term, n| Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 1))));
    terms.sum::<f64>() * std::f64::consts::FRAC_2_SQRT_PI * (-x * x).exp()
}

fn further_functions(target: &Target) {
    let sets: [[FloatFunction; 4]; 2] = [
        [
            (|s, t| s.erf() + t.erf(), |s, t| erf(s) + erf(t)),
            (|s, t| (s * 0.2).tan() + (t * 0.2).tan(), |s, t| (s * 0.2).tan() + (t * 0.2).tan()),
            (|s, t| s.atan() * t.atan(), |s, t| s.atan() * t.atan()),
            (|s, t| s.softplus() - t.softplus(), |s, t| s.exp().ln_1p() - t.exp().ln_1p()),
        ],
        [
            (|s, t| (s * s).log1p() + (t * 0.2).log1p(), |s, t| (s * s).ln_1p() + (t * 0.2).ln_1p()),
            (|s, t| (s * 0.3).expm1() + (t * 0.3).expm1(), |s, t| (s * 0.3).exp_m1() + (t * 0.3).exp_m1()),
            (|s, t| (s * 0.3).sinh() * t.tanh(), |s, t| (s * 0.3).sinh() * t.tanh()),
            (|s, t| (s * 0.3).cosh() - (t * 0.3).cosh(), |s, t| (s * 0.3).cosh() - (t * 0.3).cosh()),
        ],
    ];
    sets.iter().for_each(|functions| verify_functions(target, functions));
}

fn small_arguments_keep_their_digits(target: &Target) {
    let values = [1e-30f32, -1e-12, 3e-8, -1e-7, 1e-5, -1e-3, 0.1, -0.49, 0.51];
    let plain = |x: f32| [x.ln_1p(), x.exp_m1(), x.sinh(), x.tan(), x.atan(), erf(x.into()) as f32, x.abs().ln_1p()];
    let expected = lookup(Tensor::<2>::from_data(values.map(plain), &target.device));
    let loaded = lookup(Tensor::<1>::from_data(values, &target.device));
    assert_holds(target, [1, 7, values.len(), 1], |at| {
        let x = loaded.at(at.q);
        let results = [x.log1p(), x.expm1(), x.sinh(), x.tan(), x.atan(), x.erf(), x.abs().ln().softplus()];
        let own = results.into_iter().enumerate().fold(x, |own, (head, result)| select(at.head.eq(head), result, own));
        (own / expected.at((at.q, at.head)) - 1.0).abs().lt(1e-5)
    });
}

/// The oracle would differentiate through anything that it reads, so there the stopped values are plain numbers.
fn detach_stops_a_gradient(target: &Target) {
    let case = Case::new([1, 2, 70, 16], target.dtype()).learning_random(&[70]);
    let build = |learned: &Learned<'_>| {
        let table = lookup(learned.get::<1>(0));
        Attention::new().score(Score::from_fn(|score, at| {
            let entry = table.at(at.kv);
            score * entry.detach().tanh() + entry * entry.detach()
        }))
    };
    let stopped = |key: i32| case.learned[0].values[key as usize];
    let meaning = Meaning::full()
        .scoring(|score, at, read| score * stopped(at.kv).tanh() + read.at(0, &[at.kv]) * stopped(at.kv));
    case.verify_learned(target, build, &meaning);

    let results = case.run(target, &Attention::new().score(Score::from_fn(|score, _| score.detach())));
    let faults = case.faults(&results, &Meaning::full());
    assert!(faults.iter().all(|fault| fault.starts_with("Dq") || fault.starts_with("Dk")), "{faults:?}");
    assert!(results.q.values.iter().chain(&results.k.values).all(|&gradient| gradient == 0.0));
}

fn branch_not_taken_leaks_nothing(target: &Target) {
    let functions: [FloatFunction; 4] = [
        (|s, t| select(t.gt(0.0), s * t.sqrt(), s), |s, t| if t > 0.0 { s * t.sqrt() } else { s }),
        (|s, t| s + t.max(0.0).sqrt(), |s, t| s + t.max(0.0).sqrt()),
        (|s, t| s * t.abs().floor().sqrt(), |s, t| s * t.abs().floor().sqrt()),
        (
            |s, t| select(t.gt(0.0), (s * t).max(0.0).powf(1.5), t),
            |s, t| if t > 0.0 { (s * t).max(0.0).powf(1.5) } else { t },
        ),
    ];
    verify_functions(target, &functions);
}
