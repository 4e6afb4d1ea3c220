//! Applying a `Linear` so that its bias is cheap to train.

use burn::{
    nn::Linear,
    tensor::{Tensor, module::linear},
};

/// Fewer rows are summed about as quickly in one stage.
const FEWEST_ROWS: usize = 256;

/// What `projection.forward(x)` gives.
///
/// Without autotune, Burn sums a bias's gradient with one thread for every few channels, each of which goes
/// through all rows. That takes longer than the projection. So the bias is repeated for groups of rows, and
/// autodiff sums within all groups at once, and then over the groups.
pub(super) fn project<const D: usize>(projection: &Linear, x: Tensor<D>) -> Tensor<D> {
    let rows: usize = x.dims()[..D - 1].iter().product();
    let bias = projection.bias.as_ref().map(|bias| bias.val()).filter(|bias| bias.is_tracked() && rows >= FEWEST_ROWS);
    let groups = || (2..=rows.isqrt()).rev().find(|&groups| rows.is_multiple_of(groups));
    let Some((bias, groups)) = bias.and_then(|bias| Some((bias, groups()?))) else {
        return projection.forward(x);
    };
    let (product, [channels]) = (linear(x, projection.weight.val(), None), bias.dims());
    let shape = product.dims();
    let repeated = bias.reshape([1, 1, channels]).expand([groups, 1, channels]);
    (product.reshape([groups, rows / groups, channels]) + repeated).reshape(shape)
}
