//! `linear`, through cuBLASLt and through Burn's own product, and the precision of modules.

use crate::harness::{Array, Target, gradients_of, launched, panic_message, relative_error};
use burn::tensor::{DType, Device, Tensor, capture, module};
use burn_flash_attention::{
    Attention, Mask, Precision, linear, linear_with,
    nn::{
        GroupedQueryAttentionConfig, MultiHeadLatentAttentionConfig, TransformerEncoderConfig, TransformerEncoderInput,
    },
    overwrite,
};

tests! {
    Ampere: each_type_and_size, views_of_every_kind, only_wanted_gradients, under_checkpointing, in_a_graph,
        modules_launch_no_product_of_burns;
    Portable: flex32_counts_as_f32;
    Host: burns_product_serves_elsewhere, mistakes_are_named, modules_at_a_lower_precision;
}

const PRODUCT: &str = "cublaslt_matmul";

/// x, the weight, the bias and the incoming gradient.
fn arrays([batch, rows, from, to]: [usize; 4], dtype: DType) -> [Array; 4] {
    let shapes = [&[batch, rows, from][..], &[from, to], &[to], &[batch, rows, to]];
    std::array::from_fn(|input| Array::random(shapes[input], input as u64).rounded(dtype))
}

/// The output, and the gradients of x, the weight and the bias.
fn results(
    arrays: &[Array; 4],
    (device, dtype): (&Device, DType),
    layer: impl FnOnce(Tensor<3>, Tensor<2>, Tensor<1>) -> Tensor<3>,
) -> [Array; 4] {
    let (x, weight, bias) = (
        arrays[0].tensor::<3>(device, dtype),
        arrays[1].tensor::<2>(device, dtype),
        arrays[2].tensor::<1>(device, dtype),
    );
    let (x, weight, bias) = (x.require_grad(), weight.require_grad(), bias.require_grad());
    let out = layer(x.clone(), weight.clone(), bias.clone());
    let all = (out.clone() * arrays[3].tensor(device, dtype)).sum().backward();
    [
        Array::of(out),
        Array::of(x.grad(&all).unwrap()),
        Array::of(weight.grad(&all).unwrap()),
        Array::of(bias.grad(&all).unwrap()),
    ]
}

fn exact(arrays: &[Array; 4]) -> [Array; 4] {
    results(arrays, (&Device::flex().autodiff(), DType::F64), |x, weight, bias| module::linear(x, weight, Some(bias)))
}

/// A result is rounded once, or its operands are, to so many `bits`.
#[track_caller]
fn assert_close(got: &[Array], expected: &[Array], bits: i32) {
    for (number, (got, expected)) in got.iter().zip(expected).enumerate() {
        let error = relative_error(got, expected);
        assert!(
            got.shape == expected.shape && error < 2f64.powi(1 - bits),
            "result {number} {:?} is off by {error}",
            got.shape
        );
    }
}

fn each_type_and_size(target: &Target) {
    let types = [
        (DType::BF16, Precision::Tf32, 8),
        (DType::F16, Precision::Tf32, 11),
        (DType::F32, Precision::Tf32, 10),
        (DType::F32, Precision::Exact, 20),
        (DType::F32, Precision::Bf16, 7),
    ];
    for sizes in [[2, 65, 64, 96], [1, 1, 40, 24], [3, 7, 13, 5], [2, 9, 1, 17], [2, 9, 17, 1], [1, 3000, 16, 8]] {
        for (dtype, precision, bits) in types {
            let arrays = arrays(sizes, dtype);
            let layer = |x, weight, bias| linear_with(x, weight, Some(bias), precision);
            let (got, kernels) = launched(target, || results(&arrays, (&target.device, dtype), layer));
            assert_close(&got, &exact(&arrays), bits);
            assert_eq!(kernels.iter().filter(|&&name| name == PRODUCT).count(), 3, "{kernels:?}");
        }
    }
}

/// Each gives the same values in other strides.
fn views_of_every_kind(target: &Target) {
    fn relaid<const D: usize>(tensor: Tensor<D>, [first, second]: [usize; 2]) -> Tensor<D> {
        let swapped = tensor.swap_dims(first, second);
        let shape = swapped.dims();
        swapped.flatten::<1>(0, D - 1).reshape(shape).swap_dims(first, second)
    }
    let arrays = arrays([3, 10, 24, 40], DType::F16);
    for axes in [[0, 1], [1, 2], [0, 2]] {
        let layer = |x, weight, bias| relaid(linear(relaid(x, axes), relaid(weight, [0, 1]), Some(bias)), axes);
        assert_close(&results(&arrays, (&target.device, DType::F16), layer), &exact(&arrays), 11);
    }
    let tensors = |device: &Device, dtype| {
        (arrays[0].tensor::<3>(device, dtype).narrow(1, 0, 1), arrays[1].tensor::<2>(device, dtype))
    };
    let [got, expected] = [(&target.device, DType::F16), (&Device::flex(), DType::F64)].map(|(device, dtype)| {
        let (x, weight) = tensors(device, dtype);
        let vector = linear(x.clone().narrow(0, 1, 1).flatten::<1>(0, 2), weight.clone(), None);
        [Array::of(linear(x.expand([3, 5, 24]), weight, None)), Array::of(vector)]
    });
    assert_close(&got, &expected, 11);
}

fn only_wanted_gradients(target: &Target) {
    let arrays = arrays([2, 5, 16, 8], DType::F16);
    let (x, weight) = (
        arrays[0].tensor::<3>(&target.device, DType::F16).require_grad(),
        arrays[1].tensor(&target.device, DType::F16),
    );
    let incoming = arrays[3].tensor(&target.device, DType::F16);
    let (all, kernels) = launched(target, || (linear(x.clone(), weight, None) * incoming).sum().backward());
    assert_close(&[Array::of(x.grad(&all).unwrap())], &exact(&arrays)[1..], 11);
    assert_eq!(kernels.iter().filter(|&&name| name == PRODUCT).count(), 2, "{kernels:?}");
}

fn under_checkpointing(target: &Target) {
    let (arrays, device) = (arrays([2, 33, 32, 16], DType::F16), target.device.clone().gradient_checkpointing());
    let layer = |x: Tensor<3>, weight: Tensor<2>, bias| linear(x.neg(), weight.neg(), Some(bias));
    assert_close(&results(&arrays, (&device, DType::F16), layer), &exact(&arrays), 11);
}

fn in_a_graph(target: &Target) {
    let (arrays, device) = (arrays([1, 4, 64, 32], DType::F16), target.plain_device());
    let (weight, bias) = (arrays[1].tensor::<2>(&device, DType::F16), arrays[2].tensor::<1>(&device, DType::F16));
    let x = Array::full(&[1, 4, 64], 0.0).tensor::<3>(&device, DType::F16);
    let mut graph = capture(&device, || linear(x.clone(), weight.clone(), Some(bias.clone())));
    assert!(graph.is_hardware());
    overwrite(&x, arrays[0].tensor(&device, DType::F16)).unwrap();
    // SAFETY: the tensors outlive the graph, and only this thread touches them.
    let out = unsafe { graph.replay() }.clone();
    assert_close(&[Array::of(out)], &exact(&arrays), 11);
}

fn modules_launch_no_product_of_burns(target: &Target) {
    let encoder = TransformerEncoderConfig::new(32, 64, 2, 1)
        .with_dropout(0.0)
        .init(&target.device)
        .with_precision(Precision::Bf16);
    let x = Array::random(&[2, 20, 32], 0).tensor::<3>(&target.device, DType::F32).require_grad();
    let (_gradients, kernels) =
        launched(target, || encoder.forward(TransformerEncoderInput::new(x)).square().sum().backward());
    let products: Vec<_> = kernels.iter().filter(|name| name.to_lowercase().contains("matmul")).collect();
    assert_eq!(products, [&PRODUCT; 18]);
}

fn burns_product_serves_elsewhere(_: &Target) {
    let (arrays, device) = (arrays([2, 150, 12, 5], DType::F32), Device::flex().autodiff());
    for (precision, bits) in [(Precision::Tf32, 20), (Precision::F16, 9)] {
        let layer = |x, weight, bias| linear_with(x, weight, Some(bias), precision);
        assert_close(&results(&arrays, (&device, DType::F32), layer), &exact(&arrays), bits);
    }
}

fn mistakes_are_named(_: &Target) {
    let device = Device::flex();
    let (x, weight) = (Tensor::<2>::ones([3, 4], &device), Tensor::<2>::ones([4, 5], &device));
    let mistakes = [
        (x.clone().transpose(), None, "takes 4 channels"),
        (x.clone(), Some(Tensor::ones([4], &device)), "the bias has 4"),
        (x.cast(DType::F16), None, "the input is F16 and the weight is F32"),
    ];
    for (x, bias, words) in mistakes {
        let message = panic_message(|| linear(x, weight.clone(), bias));
        assert!(message.contains(words), "{message}");
    }
}

/// Burn's product would read the bits of one operand as the type of the other.
fn flex32_counts_as_f32(target: &Target) {
    let empty = |dtype| Tensor::<2>::empty([4, 4], (&target.plain_device(), dtype));
    for (dtype, precision) in [(DType::F16, Precision::Tf32), (DType::F32, Precision::F16)] {
        let message = panic_message(|| linear_with(empty(dtype), empty(DType::Flex32), None, precision));
        assert!(message.contains("the input is F16 and the weight is Flex32"), "{message}");
    }
}

/// The results stay f32, and differ by about the rounding of f16.
fn modules_at_a_lower_precision(_: &Target) {
    fn compare<M: burn::module::Module>(
        module: M,
        lower: fn(M, Precision) -> M,
        forward: fn(&M, Tensor<3>) -> Tensor<3>,
    ) {
        let [x, incoming] =
            [0, 1].map(|seed| Array::random(&[2, 9, 16], seed).tensor::<3>(&Device::flex().autodiff(), DType::F32));
        let results = |module: &M| {
            let out = forward(module, x.clone());
            assert_eq!(out.dtype(), DType::F32);
            [Array::of(out.clone()), gradients_of(module, &(out * incoming.clone()).sum().backward())]
        };
        let (expected, got) = (results(&module), results(&lower(module, Precision::F16)));
        let errors = [0, 1].map(|result| relative_error(&got[result], &expected[result]));
        assert!(errors.iter().all(|error| (1e-5..1e-2).contains(error)), "{errors:?}");
    }
    fn causal() -> Attention {
        Attention::new().mask(Mask::causal())
    }
    let device = Device::flex().autodiff();
    let grouped = GroupedQueryAttentionConfig::new(16, 4, 2).with_qk_norm(Some(1e-6)).init(&device);
    compare(grouped, |module, precision| module.with_precision(precision), |module, x| module.forward(x, &causal()));
    let latent = MultiHeadLatentAttentionConfig::new(16, 2).with_query_rank(Some(8)).with_latent_size(8).init(&device);
    compare(latent, |module, precision| module.with_precision(precision), |module, x| module.forward(x, &causal()));
    let encoder = TransformerEncoderConfig::new(16, 32, 2, 2).with_dropout(0.0).init(&device);
    compare(
        encoder,
        |module, precision| module.with_precision(precision),
        |module, x| module.forward(TransformerEncoderInput::new(x)),
    );
}
