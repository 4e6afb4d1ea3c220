use burn_flash_attention::{Mask, param, select};

/// The training mask of block diffusion (BD3-LM), over `length` noisy tokens and then their `length`
/// clean originals, both in blocks of `block`.
///
/// A noisy token sees its own noisy block and the clean blocks before it. A clean token sees the clean
/// blocks up to and including its own.
pub fn block_diffusion(length: usize, block: usize) -> Mask {
    Mask::keep(|at| {
        let [length, block] = [length, block].map(param);
        let [query_is_noisy, key_is_noisy] = [at.q, at.kv].map(|token| token.lt(length));
        let [query_block, key_block] = [at.q, at.kv].map(|token| token % length / block);
        select(
            query_is_noisy,
            select(key_is_noisy, key_block.eq(query_block), key_block.lt(query_block)),
            !key_is_noisy & key_block.le(query_block),
        )
    })
}
