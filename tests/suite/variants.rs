//! The catalogue's variants, against their definitions written out plainly.

use crate::{
    catalogue,
    harness::{Array, At, Case, Meaning, Pack, Stored, Target, as_batch, as_pack},
    masks::{bools, ints},
};
use burn::tensor::DType;
use burn_flash_attention::{Attention, Mask, merge_packed};

tests! {
    All: prefix_lm, dilated_window, global_plus_window, neighbourhood_2d, block_diffusion, tree_attention, t5_bias,
        t5_causal_bias, swin_bias, chunked, top_k_blocks;
    All: tree_beside_a_cache;
}

fn verify(target: &Target, [queries, keys]: [usize; 2], mask: Mask, keep: impl Fn(At) -> bool) {
    let case = Case::cross([2, 1, queries, 16], [1, keys, 16], target.dtype());
    case.verify(target, &Attention::new().mask(mask), &Meaning::keeping(keep));
}

fn prefix_lm(target: &Target) {
    let mask = catalogue::prefix_lm(ints(&[140, 3], [2], &target.device));
    verify(target, [280, 280], mask, |at| at.kv <= at.q || at.kv < [140, 3][at.batch as usize]);
}

fn dilated_window(target: &Target) {
    verify(target, [280, 280], catalogue::dilated_window(9, 7), |at| (-9..=9).any(|step| at.kv == at.q + 7 * step));
}

fn global_plus_window(target: &Target) {
    let is_global = |batch: i32, token: i32| token == 200 * batch;
    let flags: Vec<bool> = (0..560).map(|flat| is_global(flat / 280, flat % 280)).collect();
    let mask = catalogue::global_plus_window(bools(&flags, [2, 280], &target.device), 10);
    verify(target, [280, 280], mask, |at| {
        (at.q - at.kv).abs() <= 10 || is_global(at.batch, at.q) || is_global(at.batch, at.kv)
    });
}

fn neighbourhood_2d(target: &Target) {
    let span = |centre: i32, extent: i32| {
        let first = (centre - 2).clamp(0, extent - 5);
        first..first + 5
    };
    let keep = |at: At| span(at.q / 13, 22).contains(&(at.kv / 13)) && span(at.q % 13, 13).contains(&(at.kv % 13));
    verify(target, [286, 286], catalogue::neighbourhood_2d(22, 13, 5), keep);
}

fn block_diffusion(target: &Target) {
    let keep = |at: At| match (at.q < 140, at.kv < 140) {
        (true, true) => at.q / 20 == at.kv / 20,
        (true, false) => (at.kv - 140) / 20 < at.q / 20,
        (false, true) => false,
        (false, false) => at.kv / 20 <= at.q / 20,
    };
    verify(target, [280, 280], catalogue::block_diffusion(140, 20), keep);
}

fn tree_attention(target: &Target) {
    let parents = [None, Some(0), Some(0), Some(1), None, Some(4), Some(3)];
    let mask = catalogue::tree_attention(&parents, &target.device);
    for prefix in [0, 125] {
        let lineage = |at: At| std::iter::successors(Some(at.q as usize), |&node| parents[node]);
        let keep = |at: At| (at.kv as usize) < prefix || lineage(at).any(|node| prefix + node == at.kv as usize);
        verify(target, [7, prefix + 7], mask.clone(), keep);
    }
}

/// A tree that is kept out of the cache.
fn tree_beside_a_cache(target: &Target) {
    let (parents, prefix, device) = ([None, Some(0), Some(0), Some(1), None], 70, target.plain_device());
    let case = Case::cross([1, 2, 5, 16], [1, prefix + 5, 16], target.dtype());
    let stored = Pack::cross(&[5], &[prefix]);
    let cached = Stored::paged(&case, &stored, 16).keys_of(&stored, case.dtype, &device);
    let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| as_pack(array.tensor(&device, case.dtype)));
    let [k, v] = [k, v].map(|all| all.narrow(0, prefix, 5));
    let tree = target.forced(Attention::new().mask(catalogue::tree_attention(&parents, &device)));
    let merged = merge_packed([
        target.forced(Attention::new()).forward_cached_with_lse(q.clone(), &cached),
        tree.forward_packed_with_lse(q, k, v, &Pack::of(&[5]).packing(&device)),
    ]);
    let lineage = |at: At| std::iter::successors(Some(at.q as usize), |&node| parents[node]);
    let keep = |at: At| (at.kv as usize) < prefix || lineage(at).any(|node| prefix + node == at.kv as usize);
    case.assert_outputs_meet(target, as_batch(merged), &Meaning::keeping(keep));
}

fn chunked(target: &Target) {
    for queries in [280, 9] {
        let keep = |at: At| at.kv <= at.position && at.kv >= at.position - at.position % 92;
        verify(target, [queries, 280], catalogue::chunked(92), keep);
    }
}

fn top_k_blocks(target: &Target) {
    let affinity = Array::random(&[2, 1, 7, 7], 9).rounded(DType::F32);
    for count in [0, 2, 9] {
        let keep = |at: At| {
            let [own, other] = [at.q, at.kv].map(|token| token as usize / 40);
            let row = affinity.part(&[at.batch as usize, 0, own]);
            at.kv <= at.q && (own == other || row[..own].iter().filter(|&&rival| rival > row[other]).count() < count)
        };
        verify(
            target,
            [280, 280],
            catalogue::top_k_blocks(affinity.tensor(&target.device, DType::F32), 40, count),
            keep,
        );
    }
}

/// With T5's own sizes, the wide buckets start at 8 times the powers of the root of two.
fn t5_bias(target: &Target) {
    let wide_bucket = |gap: i32| 8 + (1..8).filter(|bucket| gap * gap >= 64 << bucket).count() as i32;
    let meaning = Meaning::full().scoring(|score, at, read| {
        let gap = (at.kv - at.q).abs();
        score + read.at(0, &[if gap < 8 { gap } else { wide_bucket(gap) } + if at.kv > at.q { 16 } else { 0 }, at.head])
    });
    let case = Case::new([1, 2, 150, 16], target.dtype()).learning_random(&[32, 2]);
    case.verify_learned(target, |learned| Attention::new().score(catalogue::t5_bias(learned.get(0), 128)), &meaning);
}

/// Its wide buckets start at 16 times the powers of the 16th root of eight.
fn t5_causal_bias(target: &Target) {
    let wide_bucket = |gap: i32| 16 + (1..16).filter(|bucket| (gap as u128).pow(16) >= 1 << (64 + 3 * bucket)).count();
    let meaning = Meaning::full().scoring(|score, at, read| {
        let gap = (at.q - at.kv).max(0);
        score + read.at(0, &[if gap < 16 { gap } else { wide_bucket(gap) as i32 }, at.head])
    });
    let case = Case::new([1, 2, 150, 16], target.dtype()).learning_random(&[32, 2]);
    let bias = |table| Attention::new().score(catalogue::t5_causal_bias(table, 128));
    case.verify_learned(target, |learned| bias(learned.get(0)), &meaning);
}

fn swin_bias(target: &Target) {
    let meaning = Meaning::full().scoring(|score, at, read| {
        score + read.at(0, &[(at.q / 7 - at.kv / 7 + 6) * 13 + at.q % 7 - at.kv % 7 + 6, at.head])
    });
    let case = Case::new([3, 2, 49, 32], target.dtype()).learning_random(&[169, 2]);
    case.verify_learned(target, |learned| Attention::new().score(catalogue::swin_bias(learned.get(0), 7)), &meaning);
}
