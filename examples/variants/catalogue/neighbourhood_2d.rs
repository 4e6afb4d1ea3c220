use burn_flash_attention::{Mask, param, rule::IntExpr};

/// Neighbourhood attention (NATTEN) on a row-major grid: a query sees the `side` x `side` square
/// around it. At an edge the square moves inwards, so every query sees as many keys.
///
/// # Panics
///
/// If `side` is even.
pub fn neighbourhood_2d(height: usize, width: usize, side: usize) -> Mask {
    assert!(side % 2 == 1, "a neighbourhood needs an odd side to have a centre, not {side}");
    Mask::keep(|at| {
        let [height, width, radius] = [height, width, side / 2].map(param);
        let is_near = |query: IntExpr, key: IntExpr, extent: IntExpr| {
            let centre = query.clamp(radius, extent - 1 - radius);
            (key - centre).abs().le(radius)
        };
        is_near(at.q / width, at.kv / width, height) & is_near(at.q % width, at.kv % width, width)
    })
}
