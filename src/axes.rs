//! Views that give every call the axes of a batch. A pack, `[tokens, H, D]`, is a batch of one, `[1, H, tokens, D]`.
//!
//! Burn copies a strided tensor to add an axis to it, so the fused op takes and gives packs as they are.

use burn::{
    backend::{Dispatch, ops::FloatTensorOps},
    tensor::{Shape, Tensor},
};

/// Burn's own `reshape` takes a size of zero to mean "as it was".
fn reshape<const FROM: usize, const TO: usize>(tensor: Tensor<FROM>, shape: [usize; TO]) -> Tensor<TO> {
    Tensor::from_dispatch(Dispatch::float_reshape(tensor.into_dispatch(), Shape::new(shape)))
}

/// The sizes of a pack or of a batch, as those of a batch.
pub(crate) fn batch_dims<const D: usize>(tensor: &Tensor<D>) -> [usize; 4] {
    match tensor.dims()[..] {
        [tokens, heads, size] => [1, heads, tokens, size],
        [batch, heads, rows, size] => [batch, heads, rows, size],
        _ => unreachable!("q, k and v have three axes or four"),
    }
}

/// A pack as a batch, or a batch as it is.
pub(crate) fn as_batch<const D: usize>(tensor: Tensor<D>) -> Tensor<4> {
    match tensor.dims()[..] {
        [tokens, heads, size] => reshape(tensor, [1, tokens, heads, size]).swap_dims(1, 2),
        _ => Tensor::from_dispatch(tensor.into_dispatch()),
    }
}

/// A batch with `D` axes: as it is, or as a pack.
pub(crate) fn with_axes<const D: usize>(batch: Tensor<4>) -> Tensor<D> {
    let [_, heads, tokens, size] = batch.dims();
    match D {
        3 => Tensor::from_dispatch(reshape(batch.swap_dims(1, 2), [tokens, heads, size]).into_dispatch()),
        _ => Tensor::from_dispatch(batch.into_dispatch()),
    }
}

/// k and v for each batch entry of q, as views, if they have a batch of 1 and q has another.
pub(crate) fn shared_keys(q: &Tensor<4>, keys: [Tensor<4>; 2]) -> [Tensor<4>; 2] {
    let batch = q.dims()[0];
    if batch == 1 || keys.iter().any(|tensor| tensor.dims()[0] != 1 || !tensor.dtype().is_float()) {
        return keys;
    }
    keys.map(|tensor| {
        let [_, heads, rows, size] = tensor.dims();
        // Burn's own `expand` refuses a size of zero.
        Tensor::from_dispatch(Dispatch::float_expand(tensor.into_dispatch(), Shape::new([batch, heads, rows, size])))
    })
}

/// From `[tokens, H]` to `[1, H, tokens]`.
pub(crate) fn batch_lse(lse: Tensor<2>) -> Tensor<3> {
    let [tokens, heads] = lse.dims();
    reshape(lse.transpose(), [1, heads, tokens])
}

/// From `[1, H, tokens]` to `[tokens, H]`.
pub(crate) fn packed_lse(lse: Tensor<3>) -> Tensor<2> {
    let [_, heads, tokens] = lse.dims();
    reshape(lse, [heads, tokens]).transpose()
}
