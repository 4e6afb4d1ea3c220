//! Dropout: its pattern, its seed, and the gradients through it.

use crate::harness::{Array, Case, Learned, Meaning, Target, assert_equal, assert_rounds_to};
use burn::tensor::{DType, Tensor, capture};
use burn_flash_attention::{Attention, Mask, Score, lookup};

tests! {
    All: replay, pattern_follows_the_seed, gradients, gradients_with_rules, nothing_or_everything, only_in_training,
        beside_sixteen_captures;
    Engines: same_pattern_as_the_reference;
    Gpu: each_replay_of_a_graph_differs;
    Host: pattern_looks_independent;
}

const SEED: u64 = 7;

/// With q zero and v the identity, an output row shows the weights of its query.
fn showing_weights([batch, heads, queries, keys]: [usize; 4], dtype: DType) -> Case {
    let case = Case::cross([batch, heads, queries, 64], [heads, keys, keys], dtype);
    let v = Array::from_fn(case.v.dims(), |[_, _, row, channel]| f64::from(row == channel));
    Case { q: case.q.map(|_| 0.0), v, out_gradient: case.out_gradient.map(|_| 1.0), ..case }
}

/// The factor on each weight of the first call after seeding.
fn factors(target: &Target, shape: [usize; 4], probability: f64) -> Array {
    let case = showing_weights(shape, DType::F32);
    let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| array.tensor(&target.device, DType::F32));
    target.device.seed(SEED);
    let weights = Array::of(Attention::new().dropout(probability).reference(q, k, v));
    weights.map(|weight| if weight == 0.0 { 0.0 } else { 1.0 / (1.0 - probability) })
}

fn replay(target: &Target) {
    let (case, attention) = (showing_weights([1, 2, 64, 64], DType::F16), Attention::new().dropout(0.5));
    target.device.seed(SEED);
    let [first, second] = [(); 2].map(|()| case.run(target, &attention));
    assert!(first.out.values.iter().all(|&weight| weight == 0.0 || weight == 1.0 / 32.0));
    let column = |[_, head, key, _]: [usize; 4]| (0..64).map(|query| first.out.part(&[0, head, query])[key]).sum();
    assert_equal(&first.v, &Array::from_fn([1, 2, 64, 64], column));
    assert_rounds_to(&first.lse.values, [64f64.ln(); 128], DType::F32);
    assert!(first.out.part(&[0, 0]) != first.out.part(&[0, 1]), "two heads have one pattern");
    assert!(first.out != second.out, "two calls have one pattern");

    target.device.seed(SEED);
    let checkpointed = Target { device: target.device.clone().gradient_checkpointing(), ..target.clone() };
    let again = case
        .run_with(&checkpointed, |_, [q, k, v]| target.forced(attention).forward_with_lse(q * 1.0, k * 1.0, v * 1.0));
    again.assert_equal(&first);
}

fn pattern_follows_the_seed(target: &Target) {
    let (case, attention) = (showing_weights([2, 2, 64, 64], DType::F16), Attention::new().dropout(0.5));
    let x = case.q.tensor::<4>(&target.device, DType::F16);
    let seeded = |seed| {
        target.device.seed(seed);
        case.run(target, &attention).out
    };
    let first = seeded(1);
    assert!(first != seeded(2) && first.part(&[0]) != first.part(&[1]));

    // Neither a plan nor a refused call draws.
    target.device.seed(1);
    attention.plan(&x, &x, &x).unwrap();
    attention.clone().scale(f64::NAN).try_forward(x.clone(), x.clone(), x).unwrap_err();
    assert_equal(&case.run(target, &attention).out, &first);
}

fn same_pattern_as_the_reference(target: &Target) {
    let shape = [2, 3, target.size(70, 400), target.size(130, 256)];
    let expected = factors(target, shape, 0.75).map(|factor| factor / shape[3] as f64);
    target.device.seed(SEED);
    let results = showing_weights(shape, DType::F16).run(target, &Attention::new().dropout(0.75));
    assert_rounds_to(&results.out.values, expected.values, DType::F16);
}

fn gradients(target: &Target) {
    let factors = factors(target, [2, 2, 150, 200], 0.3);
    for &size in target.size(&[16][..], &[64, 128, 256]) {
        let case = Case::cross([2, 2, 150, size], [1, 200, size], target.dtype()).with_lse_gradient();
        target.device.seed(SEED);
        let attention = Attention::new().mask(Mask::causal()).dropout(0.3);
        case.verify(target, &attention, &Meaning::causal().with_dropout(&factors));
    }
}

fn gradients_with_rules(target: &Target) {
    let factors = factors(target, [1, 2, 150, 200], 0.1);
    let case = Case::cross([1, 2, 150, 32], [1, 200, 32], target.dtype()).learning_random(&[200]).learning_random(&[2]);
    let meaning = Meaning::keeping(|at| at.q / 50 != at.kv / 70)
        .scoring(|score, at, read| score * read.at(0, &[at.kv]))
        .with_sinks(1)
        .with_dropout(&factors);
    for is_deterministic in [false, true] {
        let build = |learned: &Learned<'_>| {
            let gains = lookup(learned.get::<1>(0));
            Attention::new()
                .mask(Mask::keep(|at| (at.q / 50).ne(at.kv / 70)))
                .score(Score::from_fn(|score, at| score * gains.at(at.kv)))
                .sinks(learned.get(1))
                .dropout(0.1)
                .deterministic(is_deterministic)
        };
        target.device.seed(SEED);
        case.verify_learned(target, build, &meaning);
    }
}

fn nothing_or_everything(target: &Target) {
    let case = Case::new([1, 2, 70, 64], DType::F16);
    case.run(target, &Attention::new().dropout(0.0)).assert_equal(&case.run(target, &Attention::new()));
    let results = case.run(target, &Attention::new().dropout(1.0));
    for array in [results.out, results.q, results.k, results.v] {
        assert!(array.values.iter().all(|&value| value == 0.0));
    }
}

fn only_in_training(target: &Target) {
    let x = Array::random(&[1, 2, 70, 64], 1).tensor::<4>(&target.plain_device(), DType::F16);
    let attend = |attention| Array::of(target.forced(attention).forward(x.clone(), x.clone(), x.clone()));
    assert_equal(&attend(Attention::new().dropout(0.5)), &attend(Attention::new()));
}

/// Its seed is a capture too, but not one of the user's sixteen.
fn beside_sixteen_captures(target: &Target) {
    let factors = factors(target, [1, 2, 40, 40], 0.2);
    let case = (0..16).fold(Case::new([1, 2, 40, 16], DType::F16), |case, _| case.learning_random(&[2]));
    let build = |learned: &Learned<'_>| {
        let gains: Vec<_> = (0..16).map(|number| lookup(learned.get::<1>(number))).collect();
        let rule =
            Score::from_fn(|score, at| gains.iter().fold(score, |score, gain| score + score * gain.at(at.head) * 0.1));
        Attention::new().score(rule).dropout(0.2)
    };
    let meaning = Meaning::full()
        .scoring(|score, at, read| (0..16).fold(score, |score, gain| score + score * read.at(gain, &[at.head]) * 0.1))
        .with_dropout(&factors);
    target.device.seed(SEED);
    case.verify_learned(target, build, &meaning);
}

fn each_replay_of_a_graph_differs(target: &Target) {
    let case = showing_weights([1, 2, 64, 64], DType::F16);
    let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| array.tensor::<4>(&target.device, DType::F16));
    let incoming = case.out_gradient.tensor::<4>(&target.plain_device(), DType::F16);
    let attention = target.forced(Attention::new().dropout(0.5));
    let mut graph = capture(&target.plain_device(), || -> [Tensor<4>; 2] {
        let v = v.clone().require_grad();
        let out = attention.forward(q.clone(), k.clone(), v.clone());
        let gradients = crate::backward_from::seeded(out.clone(), incoming.clone()).backward();
        [out.inner(), v.grad(&gradients).unwrap()]
    });
    assert!(graph.is_hardware());
    let mut seen = Vec::new();
    for _ in 0..4 {
        // SAFETY: the tensors that the graph reads are alive, and nothing else uses the device.
        let [out, to_v] = unsafe { graph.replay() }.clone().map(Array::of);
        let column = |[_, head, key, _]: [usize; 4]| (0..64).map(|query| out.part(&[0, head, query])[key]).sum();
        assert_equal(&to_v, &Array::from_fn([1, 2, 64, 64], column));
        assert!(!seen.contains(&out), "replay {} repeats a pattern", seen.len());
        seen.push(out);
    }
}

/// Each statistic is a mean of products of centred decisions, and must lie within five deviations of zero.
fn pattern_looks_independent(target: &Target) {
    const SIDE: usize = 512;
    for probability in [0.1, 0.5] {
        let pattern = factors(target, [2, 2, SIDE, SIDE], probability);
        let deviation = (probability * (1.0 - probability)).sqrt();
        let centred = pattern.map(|factor| (f64::from(factor == 0.0) - probability) / deviation).values;
        let assert_unbiased = |what: &str, terms: Vec<f64>| {
            let score = terms.iter().sum::<f64>() / (terms.len() as f64).sqrt();
            assert!(score.abs() < 5.0, "{what} is {score} deviations off at {probability}");
        };
        let (head, batch) = (SIDE * SIDE, 2 * SIDE * SIDE);
        let groups: [&[usize]; 9] =
            [&[], &[1], &[8], &[SIDE], &[SIDE + 1], &[head], &[batch], &[1, 2], &[1, SIDE, SIDE + 1]];
        for offsets in groups {
            let product =
                |flat: usize| offsets.iter().map(|offset| centred[flat + offset]).product::<f64>() * centred[flat];
            let end = centred.len() - offsets.last().unwrap_or(&0);
            assert_unbiased(&format!("the product at offsets {offsets:?}"), (0..end).map(product).collect());
        }
        centred.chunks(SIDE).for_each(|row| assert_unbiased("a row", row.into()));
        for key in 0..SIDE {
            assert_unbiased("a column", centred[key..head].iter().step_by(SIDE).copied().collect());
        }
    }
}
