use burn::tensor::Tensor;
use burn_flash_attention::{Score, lookup, param};

/// Swin's relative position bias, within a row-major window of `side` x `side` tokens.
///
/// `table` is `[(2 * side - 1)^2, heads]`, with a row for each offset from key to query, and gets a
/// gradient.
pub fn swin_bias(table: Tensor<2>, side: usize) -> Score {
    let table = lookup(table);
    Score::from_fn(|score, at| {
        let side = param(side);
        let (dy, dx) = (at.q / side - at.kv / side, at.q % side - at.kv % side);
        score + table.at(((dy + side - 1) * (2 * side - 1) + (dx + side - 1), at.head))
    })
}
