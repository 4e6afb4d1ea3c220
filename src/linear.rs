//! Linear layers, through cuBLASLt where there is an NVIDIA GPU.

use crate::{Precision, calls::or_panic, check::check_devices};
use burn::tensor::{DType, Tensor, module};

/// Fewer rows are summed about as quickly in one stage.
const FEWEST_ROWS: usize = 256;

/// `input x weight + bias`, as [Burn's `linear`](burn::tensor::module::linear) gives it. `weight` is
/// `[channels in, channels out]`.
///
/// On an NVIDIA GPU, the product with its bias and the gradients of the input and the weight go through
/// cuBLASLt, which is several times faster. f32 is
/// multiplied as TF32, as in Burn. On another device, without that library, or in another type than f32, bf16 and f16,
/// Burn's product serves, and `log` says so once.
///
/// ```
/// # use burn::{nn::LinearConfig, tensor::{Device, Tensor}};
/// # let device = Device::flex();
/// let (layer, x) = (LinearConfig::new(8, 3).init(&device), Tensor::<3>::ones([2, 5, 8], &device));
/// let out = burn_flash_attention::linear(x.clone(), layer.weight.val(), layer.bias.as_ref().map(|bias| bias.val()));
/// assert!(out.all_close(layer.forward(x), None, Some(1e-6)));
/// ```
///
/// # Panics
///
/// If the shapes, types or devices of the tensors do not fit each other.
#[track_caller]
pub fn linear<const D: usize>(input: Tensor<D>, weight: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<D> {
    linear_with(input, weight, bias, Precision::default())
}

/// As [`linear`], with the operands of f32 rounded as `precision` says. With 16 bits, all tensors are cast, and the result
/// is cast back, so f32 weights train at the speed of bf16. [`Exact`](Precision::Exact) binds cuBLASLt alone: on an
/// NVIDIA GPU without it, Burn's product may round to TF32. [`Fp8`](Precision::Fp8) is attention's alone, and here means bf16.
#[track_caller]
pub fn linear_with<const D: usize>(
    input: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    precision: Precision,
) -> Tensor<D> {
    let dtype = input.dtype();
    assert_types(dtype, &weight, &bias);
    cast(lowered_linear(input, weight, bias, precision), dtype)
}

#[track_caller]
fn assert_types(dtype: DType, weight: &Tensor<2>, bias: &Option<Tensor<1>>) {
    assert_same_type("linear", dtype, "the weight is", weight.dtype());
    assert_same_type("linear", dtype, "the bias is", bias.as_ref().map_or(dtype, Tensor::dtype));
}

/// For the input of a `call`, and a `subject` that it meets. Burn's own ops decide on quantized weights.
#[track_caller]
pub(crate) fn assert_same_type(call: &str, input: DType, subject: &str, other: DType) {
    let stored = |dtype: DType| if dtype == DType::Flex32 { DType::F32 } else { dtype };
    assert!(
        stored(input) == stored(other) || !input.is_float() || !other.is_float(),
        "{call}: the input is {input:?} and {subject} {other:?}; `cast` one of them"
    );
}

/// Burn's own `cast` adds a step to the graph even where it changes nothing.
pub(crate) fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if tensor.dtype() == dtype || !dtype.is_float() { tensor } else { tensor.cast(dtype) }
}

/// A tensor of f32 in the type of the products at `precision`, or any other as it is.
#[track_caller]
pub(crate) fn lowered<const D: usize>(tensor: Tensor<D>, precision: Precision) -> Tensor<D> {
    let dtype = match (tensor.dtype(), precision) {
        (DType::F32, Precision::Bf16 | Precision::Fp8) => DType::BF16,
        (DType::F32, Precision::F16) => DType::F16,
        _ => return tensor,
    };
    tensor.cast(dtype)
}

/// As [`linear_with`], but `input` may be [`lowered`] already, and the result stays so.
#[track_caller]
pub(crate) fn lowered_linear<const D: usize>(
    input: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    precision: Precision,
) -> Tensor<D> {
    let (shape, [from, to], biases) = (input.dims(), weight.dims(), bias.as_ref().map(|bias| bias.dims()[0]));
    assert!(
        shape[D - 1] == from,
        "linear: the input has shape {shape:?}, but the weight {:?} takes {from} channels",
        [from, to]
    );
    // Burn's own spreads a bias of one value over all channels.
    if let Some(biases) = biases.filter(|&biases| biases != to && biases != 1) {
        panic!("linear: the weight gives {to} channels, but the bias has {biases}");
    }
    let others = [("the weight", Some(weight.device())), ("the bias", bias.as_ref().map(Tensor::device))];
    or_panic(check_devices(
        &input.device(),
        [("the input", Some(input.device()))]
            .into_iter()
            .chain(others)
            .filter_map(|(name, device)| Some((name, device?))),
    ));
    // Burn reads the weight as the input's type, so a quantized input must not stay behind when that is lowered.
    let input = if matches!(precision, Precision::Tf32 | Precision::Exact) { input } else { input.dequantize() };
    let (input, weight, bias) =
        (lowered(input, precision), lowered(weight, precision), bias.map(|bias| lowered(bias, precision)));
    assert_types(input.dtype(), &weight, &bias);

    #[cfg(feature = "cubecl")]
    if crate::op::has_library(&input.device()) {
        let dtypes = [input.dtype(), weight.dtype()].into_iter().chain(bias.as_ref().map(Tensor::dtype));
        let other = dtypes.into_iter().find(|dtype| !matches!(dtype, DType::F32 | DType::BF16 | DType::F16));
        let sizes = [shape[..D - 1].iter().product(), from, to];
        match other {
            Some(dtype) => crate::warning::warn_once(format!("linear layers in {dtype:?} take Burn's matrix product")),
            None if sizes.iter().all(|size| (1..=i32::MAX as usize).contains(size)) => {
                let bias = bias.map(|bias| if biases == Some(to) { bias } else { bias.repeat_dim(0, to) });
                return crate::op::linear(input, weight, bias, precision == Precision::Exact);
            }
            None => (),
        }
    }
    burns_linear(input, weight, bias)
}

/// Without autotune, Burn sums a bias's gradient with one thread for every few channels, each of which goes
/// through all rows. That takes longer than the projection. So the bias is repeated for groups of rows, and
/// autodiff sums within all groups at once, and then over the groups.
fn burns_linear<const D: usize>(x: Tensor<D>, weight: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<D> {
    let (rows, [_, channels]): (usize, _) = (x.dims()[..D - 1].iter().product(), weight.dims());
    let is_costly = |bias: &Tensor<1>| bias.is_tracked() && rows >= FEWEST_ROWS && bias.dims() == [channels];
    let groups = || (2..=rows.isqrt()).rev().find(|&groups| rows.is_multiple_of(groups));
    let Some((bias, groups)) = bias.clone().filter(is_costly).and_then(|bias| Some((bias, groups()?))) else {
        return module::linear(x, weight, bias);
    };
    let product = module::linear(x, weight, None);
    let (shape, repeated) = (product.dims(), bias.reshape([1, 1, channels]).expand([groups, 1, channels]));
    (product.reshape([groups, rows / groups, channels]) + repeated).reshape(shape)
}
