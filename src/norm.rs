//! Burn's layer norm and RMS norm, each in one launch.

#[cfg(feature = "cubecl")]
use burn::module::{Content, DisplaySettings, ModuleDisplay};
use burn::{
    module::Param,
    nn::{LayerNorm, RmsNorm},
    tensor::{DType, Tensor},
};

/// What `norm.forward(input)` gives. On an NVIDIA GPU and on CubeCL's CPU runtime it is one launch that computes in f32,
/// for up to 16,384 channels, where Burn's own takes several, and a dozen in backward. Elsewhere it is Burn's. The weights
/// may have another type than the input, whose type the result has.
///
/// ```
/// # use burn::{nn::LayerNormConfig, tensor::{Device, Distribution, Tensor}};
/// # let device = Device::flex();
/// let (norm, x) = (LayerNormConfig::new(8).init(&device), Tensor::<3>::random([2, 5, 8], Distribution::Default, &device));
/// assert!(burn_flash_attention::layer_norm(x.clone(), &norm).all_close(norm.forward(x), None, Some(1e-5)));
/// ```
///
/// # Panics
///
/// Where Burn's does.
#[track_caller]
pub fn layer_norm<const D: usize>(input: Tensor<D>, norm: &LayerNorm) -> Tensor<D> {
    #[cfg(feature = "cubecl")]
    if let Some(out) =
        fused(&input, norm.gamma.val(), norm.beta.as_ref().map(|beta| beta.val()), true, || epsilon_of(norm))
    {
        return out;
    }
    let Some(common) = common_type(&input, [&norm.gamma].into_iter().chain(&norm.beta)) else {
        return norm.forward(input);
    };
    let (dtype, mut widened) = (input.dtype(), norm.clone());
    (widened.gamma, widened.beta) = (widen(&norm.gamma, common), norm.beta.as_ref().map(|beta| widen(beta, common)));
    widened.forward(input.cast(common)).cast(dtype)
}

/// As [`layer_norm`], for an RMS norm.
#[track_caller]
pub fn rms_norm<const D: usize>(input: Tensor<D>, norm: &RmsNorm) -> Tensor<D> {
    #[cfg(feature = "cubecl")]
    if let Some(out) = fused(&input, norm.gamma.val(), None, false, || Some(norm.epsilon)) {
        return out;
    }
    let Some(common) = common_type(&input, [&norm.gamma]) else { return norm.forward(input) };
    let dtype = input.dtype();
    RmsNorm { gamma: widen(&norm.gamma, common), epsilon: norm.epsilon }.forward(input.cast(common)).cast(dtype)
}

/// The type to compute in, if the input and the weights differ in theirs. Without fusion, Burn would read the bits of one as
/// the other.
fn common_type<'a, const D: usize>(
    input: &Tensor<D>,
    weights: impl IntoIterator<Item = &'a Param<Tensor<1>>>,
) -> Option<DType> {
    let all: Vec<_> = weights.into_iter().map(|weight| weight.val().dtype()).chain([input.dtype()]).collect();
    let is_mixed = all.iter().all(DType::is_float) && all.iter().any(|&dtype| dtype != input.dtype());
    is_mixed.then(|| if all.contains(&DType::F64) { DType::F64 } else { DType::F32 })
}

fn widen(weight: &Param<Tensor<1>>, dtype: DType) -> Param<Tensor<1>> {
    weight.clone().map(|values| values.cast(dtype))
}

/// Burn keeps the field private, but lists it for display, with all its digits.
#[cfg(feature = "cubecl")]
fn epsilon_of(norm: &LayerNorm) -> Option<f64> {
    let listed = norm.custom_content(Content::new(DisplaySettings::default()))?.attributes;
    listed.iter().find(|attribute| attribute.name == "epsilon")?.value.format(DisplaySettings::default()).parse().ok()
}

/// If the kernel can take the call. Burn's own norm names what is wrong with any other.
#[cfg(feature = "cubecl")]
fn fused<const D: usize>(
    input: &Tensor<D>,
    gain: Tensor<1>,
    bias: Option<Tensor<1>>,
    centres: bool,
    epsilon: impl FnOnce() -> Option<f64>,
) -> Option<Tensor<D>> {
    use burn_flash_attention_kernels::{MAX_LENGTH, RowNorm};
    let (device, size) = (input.device(), input.dims()[D - 1]);
    let fits = |vector: &Tensor<1>| {
        let devices = [("the input", device.clone()), ("a weight", vector.device())];
        vector.dims() == [size]
            && vector.dtype().is_float()
            && crate::check::check_devices(&device, devices.into_iter()).is_ok()
    };
    let has_rows =
        (1..=RowNorm::WIDEST).contains(&size) && (1..=MAX_LENGTH).contains(&(input.shape().num_elements() / size));
    let suits = has_rows
        && input.dtype().is_float()
        && fits(&gain)
        && bias.iter().all(fits)
        && crate::op::takes_layer_kernels(&device);
    let epsilon = suits.then(epsilon)??;
    Some(crate::op::norm(input.clone(), gain, bias, RowNorm { centres, epsilon }))
}
