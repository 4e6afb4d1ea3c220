//! Sums that are loops in a rule.

use crate::harness::{Array, At, Case, Learned, Meaning, Pack, Reader, Stored, Target, as_batch, as_pack};
use burn::tensor::DType;
use burn_flash_attention::{Attention, Mask, Score, lookup, sum};

tests! {
    All: second_dot_product, terms_of_the_score, one_sum_after_another, sum_in_an_index, sum_in_a_mask;
    All: sum_in_a_cache;
}

/// As unfused attention would add them up.
fn total(count: i32, read: &Reader<'_>, term: impl Fn(i32) -> f64) -> f64 {
    (0..count).fold(0.0, |sum, index| read.step(sum + read.step(term(index))))
}

/// The oracle takes a finite difference for each element that a score reads, so the case is small.
fn second_dot_product(target: &Target) {
    let factor = |rows, seed| Array::random(&[rows, 256], seed).map(|value| value / 4.0);
    let case = Case::cross([1, 1, 5, 16], [1, 9, 16], target.dtype()).learning(factor(5, 7)).learning(factor(9, 8));
    let build = |learned: &Learned<'_>| {
        let [a, b] = [0, 1].map(|number| lookup(learned.get::<2>(number)));
        Attention::new().score(Score::from_fn(|score, at| score + sum(256, |i| a.at((at.q, i)) * b.at((at.kv, i)))))
    };
    let meaning = Meaning::full()
        .scoring(|score, at, read| score + total(256, read, |i| read.at(0, &[at.q, i]) * read.at(1, &[at.kv, i])));
    case.verify_learned(target, build, &meaning);
}

/// A small perceptron of the score and the distance, over several tiles.
fn terms_of_the_score(target: &Target) {
    let case = Case::new([1, 2, 140, 16], target.dtype()).learning_random(&[2, 3, 5]);
    let meaning = Meaning::causal().scoring(|score, at, read| {
        let weight = |kind, unit| read.at(0, &[at.head, kind, unit]);
        let input = |unit| score * weight(0, unit) + f64::from(at.distance) / 64.0 * weight(1, unit);
        score + total(5, read, |unit| read.step(read.step(input(unit)).tanh()) * weight(2, unit))
    });
    for is_deterministic in [false, true] {
        let build = |learned: &Learned<'_>| {
            let weights = lookup(learned.get::<3>(0));
            let rule = Score::from_fn(|score, at| {
                let weight = |kind, unit| weights.at((at.head, kind, unit));
                let input = |unit| score * weight(0, unit) + at.distance.float() / 64.0 * weight(1, unit);
                score + sum(5, |unit| input(unit).tanh() * weight(2, unit))
            });
            Attention::new().mask(Mask::causal()).score(rule).deterministic(is_deterministic)
        };
        case.verify_learned(target, build, &meaning);
    }
}

/// The second sum has the length of the first, and the third another. One is the same for a whole row.
fn one_sum_after_another(target: &Target) {
    let case = Case::new([1, 1, 70, 16], target.dtype()).learning_random(&[70, 4]);
    let build = |learned: &Learned<'_>| {
        let table = lookup(learned.get::<2>(0));
        Attention::new().score(Score::from_fn(|score, at| {
            let mean = sum(4, |i| table.at((at.q, i))) / 4.0;
            let spread = sum(4, |i| (table.at((at.kv, i)) - mean).powi(2)) / 4.0;
            sum(3, |i| (score + spread * i.float() / 4.0).sin()) + sum(0, |_| score) + sum(1, |_| score)
        }))
    };
    let meaning = Meaning::full().scoring(|score, at, read| {
        let mean = total(4, read, |i| read.at(0, &[at.q, i])) / 4.0;
        let spread = total(4, read, |i| (read.at(0, &[at.kv, i]) - mean).powi(2)) / 4.0;
        total(3, read, |i| read.step(score + spread * f64::from(i) / 4.0).sin()) + score
    });
    case.verify_learned(target, build, &meaning);
}

/// Tensor cores add this gradient by diagonals, and find its bucket with a loop inside the gradient's own.
fn sum_in_an_index(target: &Target) {
    let case = Case::new([1, 1, 70, 16], target.dtype()).learning_random(&[5, 4]);
    let build = |learned: &Learned<'_>| {
        let table = lookup(learned.get::<2>(0));
        Attention::new().score(Score::from_fn(|score, at| {
            let bucket = sum(4, |i| at.distance.ge(i * 9 - 10).float()).int();
            score + sum(4, |i| table.at((bucket, i)) * (i + 1).float() / 4.0)
        }))
    };
    let meaning = Meaning::full().scoring(|score, at, read| {
        let bucket = (0..4).filter(|i| at.distance >= i * 9 - 10).count() as i32;
        score + total(4, read, |i| read.at(0, &[bucket, i]) * f64::from(i + 1) / 4.0)
    });
    case.verify_learned(target, build, &meaning);
}

/// Tokens with a tag in common see each other.
fn sum_in_a_mask(target: &Target) {
    let tags = Array::random(&[150, 6], 3).map(|value| f64::from(value > 0.8));
    let loaded = lookup(tags.tensor::<2>(&target.device, DType::F32));
    let mask = Mask::keep(|at| sum(6, |tag| loaded.at((at.q, tag)) * loaded.at((at.kv, tag))).gt(0.0));
    let is_shared = |q: usize, kv: usize| tags.part(&[q]).iter().zip(tags.part(&[kv])).any(|(a, b)| a * b > 0.0);
    let visible = (0..150 * 150).filter(|pair| is_shared(pair / 150, pair % 150)).count();
    assert_eq!(mask.sparsity([1, 1, 150, 150], &target.device).unwrap().visible(), visible as f64 / 22500.0);
    let meaning = Meaning::keeping(|at: At| is_shared(at.q as usize, at.kv as usize));
    Case::new([1, 1, 150, 16], target.dtype()).verify(target, &Attention::new().mask(mask), &meaning);
}

fn sum_in_a_cache(target: &Target) {
    let (pack, device) = (Pack::cross(&[1, 20], &[150, 33]), target.plain_device());
    let case = pack.case([2, 1], 16, target.dtype()).learning_random(&[2, 4]);
    let table = lookup(case.learned[0].tensor::<2>(&device, DType::F32));
    let rule = Score::from_fn(|score, at| score + sum(4, |i| table.at((at.head, i)) * (at.distance >> i & 1).float()));
    let meaning = Meaning::full().within(&pack).scoring(|score, at, read| {
        score + total(4, read, |i| read.at(0, &[at.head, i]) * f64::from(at.distance >> i & 1))
    });
    let keys = Stored::paged(&case, &pack, 16).keys_of(&pack, case.dtype, &device);
    let q = as_pack(case.q.tensor(&device, case.dtype));
    let results = target.forced(Attention::new().score(rule)).forward_cached_with_lse(q, &keys);
    case.assert_outputs_meet(target, as_batch(results), &meaning);
}
