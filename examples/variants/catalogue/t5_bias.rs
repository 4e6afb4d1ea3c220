use burn::tensor::Tensor;
use burn_flash_attention::{Score, lookup, param, rule::IntExpr, select};

/// A gap that lies exactly on a boundary, as 16, 32 and 64 do in T5, belongs to the bucket above, but
/// its logarithm may round to just below. This factor outweighs the rounding of f32.
const NUDGE: f64 = 1.0 + 2e-6;

/// The relative position bias of T5's encoder. `table` is `[buckets, heads]` and gets a gradient.
///
/// The first half of the buckets serves keys up to the query, and the second those after it.
///
/// # Panics
///
/// With fewer than 4 buckets, or a `max_distance` that is not above a quarter of their number.
pub fn t5_bias(table: Tensor<2>, max_distance: usize) -> Score {
    let per_side = table.dims()[0] / 2;
    let (bucket_of, table) = (buckets(per_side, max_distance), lookup(table));
    Score::from_fn(|score, at| {
        let bucket = bucket_of(at.distance.abs()) + select(at.distance.lt(0), param(per_side), 0);
        score + table.at((bucket, at.head))
    })
}

/// The one-directional bias of T5's decoder, in which all buckets serve keys up to the query. It hides nothing, so use
/// it with a causal mask.
///
/// # Panics
///
/// With fewer than 2 buckets, or a `max_distance` that is not above half of their number.
pub fn t5_causal_bias(table: Tensor<2>, max_distance: usize) -> Score {
    let (bucket_of, table) = (buckets(table.dims()[0], max_distance), lookup(table));
    Score::from_fn(|score, at| score + table.at((bucket_of(at.distance.max(0)), at.head)))
}

/// Half of `count` buckets hold one gap apiece, and the rest widen geometrically up to `max_distance`.
fn buckets(count: usize, max_distance: usize) -> impl Fn(IntExpr) -> IntExpr {
    let exact = count / 2;
    assert!(exact > 0, "T5's bias needs at least 2 buckets for each direction");
    assert!(max_distance > exact, "`max_distance` must be above the {exact} gaps that have a bucket each");
    let buckets_per_log = (count - exact) as f64 / (max_distance as f64 / exact as f64).ln();
    move |gap| {
        let log = (gap.float() * param(NUDGE / exact as f64)).ln();
        let [count, exact] = [count, exact].map(param);
        select(gap.lt(exact), gap, (exact + (log * param(buckets_per_log)).int()).min(count - 1))
    }
}
