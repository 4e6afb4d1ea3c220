//! `layer_norm` and `rms_norm`, against Burn's own in f64.

use crate::harness::{Array, Target, launched, relative_error};
use burn::{
    module::Param,
    nn::{LayerNormConfig, RmsNormConfig},
    tensor::{DType, Device, Tensor},
};
use burn_flash_attention::{layer_norm, rms_norm};

tests! {
    Portable: each_kind_and_size, under_checkpointing;
    Models: weights_of_another_type;
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Layer,
    LayerWithoutBias,
    Rms,
}

/// So large that leaving it out would show.
const EPSILON: f64 = 0.123_456_789;

/// The output, and the gradients of the input, the gain and any bias. The input is a view, and far from centred.
fn results(
    kind: Kind,
    [batch, rows, size]: [usize; 3],
    device: &Device,
    [stored, dtype, of_weights]: [DType; 3],
) -> Vec<Array> {
    let array = |shape: &[usize], seed| Array::random(shape, seed).map(|value| value + 2.0).rounded(stored);
    let x = array(&[rows, batch, size], 0).tensor::<3>(device, dtype).require_grad();
    let [gain, bias] = [1, 2].map(|seed| Param::from_tensor(array(&[size], seed).tensor::<1>(device, of_weights)));
    let input = x.clone().neg().swap_dims(0, 1);
    let out = if kind == Kind::Rms {
        let mut norm = RmsNormConfig::new(size).with_epsilon(EPSILON).init(device);
        norm.gamma = gain.clone();
        rms_norm(input, &norm)
    } else {
        let mut norm = LayerNormConfig::new(size).with_epsilon(EPSILON).init(device);
        (norm.gamma, norm.beta) = (gain.clone(), (kind == Kind::Layer).then(|| bias.clone()));
        layer_norm(input, &norm)
    };
    let incoming: Tensor<3> = Array::random(&[batch, rows, size], 3).rounded(stored).tensor(device, dtype);
    let all = (out.clone() * incoming).sum().backward();
    let of_weights = [gain, bias].into_iter().filter_map(|weight| weight.grad(&all)).map(Array::of);
    [Array::of(out), Array::of(x.grad(&all).unwrap())].into_iter().chain(of_weights).collect()
}

/// Each result is rounded once. Burn's RMS norm sums in f32 whatever its type.
#[track_caller]
fn verify(kind: Kind, shape: [usize; 3], device: &Device, dtype: DType) {
    let (got, expected) = (
        results(kind, shape, device, [dtype; 3]),
        results(kind, shape, &Device::flex().autodiff(), [dtype, DType::F64, DType::F64]),
    );
    let bits = match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        _ => 18,
    };
    assert_eq!([got.len(), expected.len()], [if kind == Kind::Layer { 4 } else { 3 }; 2]);
    for (number, (got, expected)) in got.iter().zip(&expected).enumerate() {
        let error = relative_error(got, expected);
        assert!(error <= 2f64.powi(-bits), "{kind:?} {shape:?} in {dtype:?}: result {number} is off by {error}");
    }
}

fn each_kind_and_size(target: &Target) {
    let cases = [
        (Kind::Layer, [2, target.size(40, 700), 24]),
        (Kind::Layer, [1, 5, 771]),
        (Kind::LayerWithoutBias, [3, 1, 7]),
        (Kind::Rms, [1, 1, 4100]),
        (Kind::Rms, [2, 9, 64]),
    ];
    for ((kind, shape), &dtype) in cases.into_iter().zip(target.dtypes().iter().cycle()) {
        let ((), kernels) = launched(target, || verify(kind, shape, &target.device, dtype));
        let own: Vec<_> = kernels.into_iter().filter(|name| name.starts_with("attention_norm")).collect();
        assert_eq!(own, ["attention_norm", "attention_norm_backward"]);
    }
}

fn under_checkpointing(target: &Target) {
    verify(Kind::Layer, [2, 9, 32], &target.device.clone().gradient_checkpointing(), DType::F32);
}

/// On Flex this is Burn's norm, and elsewhere the kernel.
fn weights_of_another_type(target: &Target) {
    for (kind, [dtype, of_weights]) in [(Kind::Layer, [DType::F32, DType::F16]), (Kind::Rms, [DType::F16, DType::F32])]
    {
        let got = results(kind, [2, 9, 32], &target.device, [DType::F16, dtype, of_weights]);
        let expected = results(kind, [2, 9, 32], &Device::flex().autodiff(), [DType::F16, DType::F64, DType::F64]);
        assert_eq!(got.len(), expected.len());
        assert!(
            got.iter().zip(&expected).all(|(got, expected)| relative_error(got, expected) <= 2f64.powi(-11)),
            "{kind:?}"
        );
    }
}
