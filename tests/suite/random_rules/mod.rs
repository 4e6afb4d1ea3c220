//! Random rules, shapes and captures against the oracle. `RULE_SEEDS=A..B` draws other seeds.

mod formula;

use crate::{
    harness::{Array, At, Case, Learned, Meaning, Target},
    masks::ints,
};
use burn_flash_attention::{Attention, Mask, Score, lookup};
use formula::{Condition, Draw, Float, LEARNED, Plain, Traced};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use std::iter;

// In quarters, so that several processes can share them.
tests! {
    All: first_quarter, second_quarter, third_quarter, fourth_quarter;
}

fn first_quarter(target: &Target) {
    check_quarter(target, 0);
}

fn second_quarter(target: &Target) {
    check_quarter(target, 1);
}

fn third_quarter(target: &Target) {
    check_quarter(target, 2);
}

fn fourth_quarter(target: &Target) {
    check_quarter(target, 3);
}

fn check_quarter(target: &Target, quarter: usize) {
    let text = std::env::var("RULE_SEEDS").unwrap_or("0..32".into());
    let parsed = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    let seeds: std::ops::Range<u64> = parsed.expect("RULE_SEEDS is A..B");
    let faults: Vec<String> = seeds.skip(quarter).step_by(4).filter_map(|seed| fault(target, seed)).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

fn draw_case(target: &Target, rng: &mut StdRng) -> Case {
    let (batch, key_heads, group) = (rng.random_range(1..=2), rng.random_range(1..=2), rng.random_range(1..=2));
    let [queries, keys] = [(); 2].map(|()| rng.random_range(1..=target.size(150, 300)));
    let size = *target.size(&[8, 24][..], &[24, 64, 128, 256]).choose(rng).unwrap();
    let dtype = if rng.random_bool(0.75) { target.dtype() } else { *target.dtypes().last().unwrap() };
    let mut case = Case::cross([batch, key_heads * group, queries, size], [key_heads, keys, size], dtype);
    // The tables of a rule, and then the sinks.
    for _ in 0..LEARNED {
        case = case.learning_random(&[rng.random_range(1..=5), rng.random_range(1..=200)]);
    }
    case = case.learning(Array::random(&[key_heads * group], 6));
    if rng.random_bool(0.3) { case.with_lse_gradient() } else { case }
}

/// `keep`, or else another mask, so that some query has two keys. With one each, every gradient of a score is zero, and
/// the rule's derivatives would go untested.
fn with_a_choice(keep: Condition, case: &Case, ids: &[i32], seed: u64) -> Condition {
    let [queries, keys] = [&case.q, &case.k].map(|array| array.shape[2] as i32);
    let place = |q: i32, kv: i32| {
        let position = q + keys - queries;
        At { batch: 0, head: 0, q, position, kv, distance: position - kv, q_token: q, kv_token: kv }
    };
    let has_choice = |keep: &Condition| {
        let seen = |q| (0..keys).filter(|&kv| keep.value(&Plain { at: place(q, kv), ids })).count();
        keys < 2 || (0..queries).any(|q| seen(q) > 1)
    };
    let mut rng = StdRng::seed_from_u64(!seed);
    iter::once(keep).chain(iter::repeat_with(|| Condition::draw(&mut rng, 3))).find(has_choice).unwrap()
}

fn fault(target: &Target, seed: u64) -> Option<String> {
    let rng = &mut StdRng::seed_from_u64(seed);
    let case = draw_case(target, rng);
    let (keep, score) = (Condition::draw(rng, 3), Float::draw_score(rng));
    let run = rng.random_range(1..90);
    let ids: Vec<i32> = (0..rng.random_range(1..300)).map(|token| token / run % 4 - 1).collect();
    let keep = with_a_choice(keep, &case, &ids, seed);
    let window = rng.random_bool(0.4).then(|| [(); 2].map(|()| rng.random_range(0..150)));
    let (has_sinks, is_deterministic) = (rng.random_bool(0.3), rng.random_bool(0.25));

    let results = case.run_learned(target, |learned: &Learned<'_>| {
        let tables: Vec<_> = (0..LEARNED).map(|table| lookup(learned.get::<2>(table))).collect();
        let ids = lookup(ints(&ids, [ids.len()], learned.device));
        let attention = Attention::new()
            .deterministic(is_deterministic)
            .mask(Mask::keep(|at| keep.trace(&Traced { at, ids: &ids, tables: &tables })))
            .score(Score::from_fn(|scaled, at| score.trace(scaled, &Traced { at, ids: &ids, tables: &tables })));
        let attention =
            window.iter().fold(attention, |attention, &[left, right]| attention.mask(Mask::window(left, right)));
        if has_sinks { attention.sinks(learned.get(LEARNED)) } else { attention }
    });
    let in_window =
        |distance: i32| window.is_none_or(|[left, right]| (-(right as i32)..=left as i32).contains(&distance));
    let meaning = Meaning::keeping(|at| in_window(at.distance) && keep.value(&Plain { at, ids: &ids }))
        .scoring(|scaled, at, read| score.value(scaled, read, &Plain { at, ids: &ids }));
    let faults = case.faults(&results, &if has_sinks { meaning.with_sinks(LEARNED) } else { meaning });
    (!faults.is_empty()).then(|| {
        let (dtype, q, k) = (case.dtype, &case.q.shape, &case.k.shape);
        format!("seed {seed}: {dtype:?}, q {q:?}, k {k:?}\nkeep {keep:?}\nscore {score:?}\n{}", faults.join("\n"))
    })
}
