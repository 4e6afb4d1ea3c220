use burn::tensor::{IndexingUpdateOp, Int, Tensor};
use burn_flash_attention::{Mask, lookup, param};

/// Causal attention to chosen blocks, as in MoBA: each `block` queries see their own block, and the `count` earlier
/// ones with the highest affinity.
///
/// `affinity` is `[B, Hq, blocks, blocks]`, finite, with queries down: say each block's first query times each block's mean
/// key. A mean of the queries would let later tokens choose for earlier ones. No gradient flows to it.
///
/// The queries of a block choose together, so whole tiles are skipped where `block` is a multiple of 128.
pub fn top_k_blocks(affinity: Tensor<4>, block: usize, count: usize) -> Mask {
    let (shape, device) = (affinity.dims(), affinity.device());
    let mut chosen = Tensor::<4, Int>::zeros(shape, &device);
    if count > 0 {
        let is_not_earlier = Tensor::tril_mask([shape[2], shape[3]], -1, &device);
        let candidates = affinity.detach().mask_fill(Tensor::<2, _>::expand(is_not_earlier, shape), f64::NEG_INFINITY);
        // With too few earlier blocks some later ones are chosen, which the causal mask hides.
        let (_, best) = candidates.topk_with_indices(count.min(shape[3]), 3);
        chosen = chosen.scatter(3, best.clone(), best.ones_like(), IndexingUpdateOp::Add);
    }
    let chosen = lookup(chosen);
    Mask::causal()
        & Mask::keep(|at| {
            let [own, other] = [at.position, at.kv].map(|token| token / param(block));
            own.eq(other) | chosen.at((at.batch, at.head, own, other)).gt(0)
        })
}
