//! Rules that a kernel evaluates in a loop, and differentiates in reverse mode.

use crate::{
    harness::{Array, At, Case, Learned, Meaning, Reader, Target},
    large_rule::{CHAIN_LINKS, CHANNELS, HASH_ROUNDS, LIMIT_LINKS, LargeRule, PERCEPTRON_WIDTH, WAVES, bucket},
};
use burn_flash_attention::{Attention, Mask, Score, lookup, select};

tests! {
    All: second_dot_product, graphormer, tensors_chosen_by_head, perceptron_of_the_distance, long_chain,
        learned_chain_at_the_limit, one_score_in_each_round, hashing_mask, many_reads_around_undefined_branches;
}

fn score(rule: LargeRule, score: f64, at: At, read: &Reader<'_>) -> f64 {
    match rule {
        LargeRule::Dot => {
            let product = |channel| read.at(0, &[at.head, at.q, channel]) * read.at(1, &[0, at.kv, channel]);
            score + (0..CHANNELS).map(product).sum::<f64>() / 4.0
        }
        LargeRule::Graphormer => {
            let table = |number, which| read.at(number, &[0, bucket(which, at.q, at.kv), at.head]);
            score + table(0, 0) + table(1, 1) * table(2, 0)
        }
        LargeRule::ByHead => score + read.at(at.head as usize % 6, &[0, at.q, at.kv]),
        LargeRule::Perceptron => {
            let hidden = |unit| read.at(0, &[0, 0, unit]) * f64::from(at.distance) / 64.0 + read.at(1, &[0, 0, unit]);
            let term = |unit| read.at(2, &[0, at.head, unit]) * hidden(unit).tanh();
            score + (0..PERCEPTRON_WIDTH).map(term).sum::<f64>() / 4.0
        }
        LargeRule::Chain => (0..CHAIN_LINKS).fold(score, |x, _| read.step(x + 0.002 * x.tanh())),
        LargeRule::Limit => (0..LIMIT_LINKS).fold(score, |x, link| read.step(x + read.at(0, &[0, 0, link]) * x.tanh())),
        LargeRule::Waves => {
            let wave = |wave| f64::from((at.q * wave + at.kv * 3) % 17).sin();
            (1..=WAVES)
                .fold(score + read.at(0, &[0, 0, at.distance]), |sum, number| read.step(sum + wave(number) / 4.0))
        }
        LargeRule::Hash => score,
    }
}

fn keeps(rule: LargeRule, at: At) -> bool {
    let round = |hash: i32, round| (hash ^ (hash >> 7)).wrapping_mul(2 * round + 33).wrapping_add(at.kv);
    rule != LargeRule::Hash || ((0..HASH_ROUNDS).fold(at.q, round) >> 9) & 3 != 0 && at.distance > -70
}

/// With `heads` of `queries` and `keys`, each of `size`. The oracle's time grows with the square of a rule's reads.
fn verify(target: &Target, rule: LargeRule, [heads, queries, keys, size]: [usize; 4], is_deterministic: bool) {
    let length = queries.max(keys);
    // A chain of large weights would magnify every rounding.
    let factor = if rule == LargeRule::Limit { 0.004 } else { 1.0 };
    let shapes = rule.learned_shapes(heads, length);
    let arrays = shapes.iter().zip(10..).map(|(shape, seed)| Array::random(shape, seed).map(|value| value * factor));
    let case = arrays.fold(Case::cross([1, heads, queries, size], [1, keys, size], target.dtype()), Case::learning);
    let build = |learned: &Learned<'_>| {
        let tensors = (0..shapes.len()).map(|number| learned.get(number)).collect();
        rule.attention(tensors, length).deterministic(is_deterministic)
    };
    let meaning = Meaning::keeping(|at| keeps(rule, at)).scoring(|scaled, at, read| score(rule, scaled, at, read));
    case.verify_learned(target, build, &meaning);
}

fn second_dot_product(target: &Target) {
    verify(target, LargeRule::Dot, [2, 70, target.size(70, 150), target.size(16, 128)], false);
}

fn graphormer(target: &Target) {
    verify(target, LargeRule::Graphormer, [2, 150, 140, target.size(16, 64)], true);
}

fn tensors_chosen_by_head(target: &Target) {
    verify(target, LargeRule::ByHead, [7, 70, target.size(70, 150), target.size(16, 256)], false);
}

fn perceptron_of_the_distance(target: &Target) {
    verify(target, LargeRule::Perceptron, [2, 12, target.size(30, 140), target.size(16, 64)], false);
}

fn long_chain(target: &Target) {
    verify(target, LargeRule::Chain, [2, 70, 150, target.size(16, 256)], false);
}

fn learned_chain_at_the_limit(target: &Target) {
    verify(target, LargeRule::Limit, [1, 10, target.size(12, 70), target.size(16, 128)], false);
}

fn one_score_in_each_round(target: &Target) {
    verify(target, LargeRule::Waves, [1, 140, 150, target.size(16, 64)], false);
}

fn hashing_mask(target: &Target) {
    verify(target, LargeRule::Hash, [2, 200, 300, target.size(16, 64)], false);
}

/// Each logarithm is NaN, and each root has an infinite slope, just where a choice leaves it out.
fn many_reads_around_undefined_branches(target: &Target) {
    let weights = Array::from_fn([6], |[number]| 0.5 + number as f64 / 8.0);
    let case = Case::new([1, 2, 70, 16], target.dtype()).learning(weights);
    let build = |learned: &Learned<'_>| {
        let weights = lookup(learned.get::<1>(0));
        Attention::new().mask(Mask::causal()).score(Score::from_fn(|score, at| {
            (0..3).fold(score, |sum, number| {
                let reach = at.distance.float() - f64::from(10 * number) - 0.5;
                let logarithm = select(reach.gt(0.0), (weights.at(number) * reach).ln(), 0.0);
                sum + (logarithm + (weights.at(number + 3) * reach).max(0.0).sqrt()) * 0.25
            })
        }))
    };
    let meaning = Meaning::causal().scoring(|score, at, read| {
        let term = |number: i32| {
            let reach = f64::from(at.distance - 10 * number) - 0.5;
            if reach > 0.0 {
                (read.at(0, &[number]) * reach).ln() + (read.at(0, &[number + 3]) * reach).sqrt()
            } else {
                0.0
            }
        };
        score + (0..3).map(term).sum::<f64>() / 4.0
    });
    case.verify_learned(target, build, &meaning);
}
