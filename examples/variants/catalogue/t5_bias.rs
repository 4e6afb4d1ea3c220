use burn::tensor::Tensor;
use burn_flash_attention::{Score, lookup, param, select};

/// A gap that lies exactly on a boundary, as 16, 32 and 64 do in T5, belongs to the bucket above, but
/// its logarithm may round to just below. This factor outweighs the rounding of f32.
const NUDGE: f64 = 1.0 + 2e-6;

/// T5's bidirectional relative position bias. `table` is `[buckets, heads]` and gets a gradient.
///
/// The first half of the buckets serves keys up to the query, and the second those after it. Within
/// each, half of the buckets hold one gap apiece, and the rest widen geometrically up to `max_distance`.
///
/// # Panics
///
/// With fewer than 4 buckets, or a `max_distance` that is not above a quarter of their number.
pub fn t5_bias(table: Tensor<2>, max_distance: usize) -> Score {
    let per_side = table.dims()[0] / 2;
    let exact = per_side / 2;
    assert!(exact > 0, "T5's bias needs at least 4 buckets");
    assert!(max_distance > exact, "`max_distance` must be above the {exact} gaps that have a bucket each");
    let buckets_per_log = (per_side - exact) as f64 / (max_distance as f64 / exact as f64).ln();

    let table = lookup(table);
    Score::from_fn(|score, at| {
        let gap = at.distance.abs();
        let log = (gap.float() * param(NUDGE / exact as f64)).ln();
        let [per_side, exact] = [per_side, exact].map(param);
        let wide_bucket = (exact + (log * param(buckets_per_log)).int()).min(per_side - 1);
        let bucket = select(gap.lt(exact), gap, wide_bucket) + select(at.distance.lt(0), per_side, 0);
        score + table.at((bucket, at.head))
    })
}
