//! The catalogue's variants, against their definitions written out plainly.

use crate::{
    catalogue,
    harness::{At, Case, Meaning, Target},
    masks::{bools, ints},
};
use burn_flash_attention::{Attention, Mask};

tests! {
    All: prefix_lm, dilated_window, global_plus_window, neighbourhood_2d, block_diffusion, tree_attention, t5_bias,
        swin_bias;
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

fn swin_bias(target: &Target) {
    let meaning = Meaning::full().scoring(|score, at, read| {
        score + read.at(0, &[(at.q / 7 - at.kv / 7 + 6) * 13 + at.q % 7 - at.kv % 7 + 6, at.head])
    });
    let case = Case::new([3, 2, 49, 32], target.dtype()).learning_random(&[169, 2]);
    case.verify_learned(target, |learned| Attention::new().score(catalogue::swin_bias(learned.get(0), 7)), &meaning);
}
