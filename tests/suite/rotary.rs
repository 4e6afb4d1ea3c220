//! `Rotary`: the norm, the rotation, the cast and the append.

use crate::harness::{Array, Target, assert_equal, launched, relative_error, vector};
use burn::tensor::{DType, Device, Tensor};
use burn_flash_attention::{Attention, CacheError, KvCacheConfig, Mask, Rotary};

tests! {
    Portable: each_setting, one_output_is_enough, under_checkpointing, appends_in_the_same_launch;
    Host: turns_as_its_formula_says, mistakes_are_named;
}

#[derive(Debug, Clone, Copy)]
struct Setting {
    tokens: usize,
    heads: [usize; 2],
    size: usize,
    pairs: usize,
    is_interleaved: bool,
    norms: [bool; 2],
}

const PLAIN: Setting =
    Setting { tokens: 5, heads: [9, 2], size: 64, pairs: 32, is_interleaved: false, norms: [false; 2] };

impl Setting {
    fn rotary(self, gains: &[Tensor<1>; 2], device: &Device) -> Rotary {
        let frequencies = Array::from_fn([self.pairs], |[pair]| 0.5f64.powi(pair as i32 % 16));
        let turning = if self.pairs == 0 { Rotary::off() } else { Rotary::new(frequencies.tensor(device, DType::F32)) };
        let of_q = if self.norms[0] { turning.query_norm(gains[0].clone(), 0.01) } else { turning };
        (if self.norms[1] { of_q.key_norm(gains[1].clone(), 0.1) } else { of_q }).interleaved(self.is_interleaved)
    }

    /// q and k, and the gradients of those and of their gains. The loss takes the outputs that are `used`.
    fn results(self, device: &Device, [stored, dtype]: [DType; 2], used: [bool; 2]) -> Vec<Array> {
        let heads = |side: usize, seed| {
            Array::random(&[self.tokens, self.heads[side], self.size], seed + side as u64).rounded(stored)
        };
        let inputs = [0, 1].map(|side| heads(side, 0).tensor::<3>(device, dtype).require_grad());
        let gains = [4, 5]
            .map(|seed| Array::random(&[self.size], seed).rounded(stored).tensor::<1>(device, dtype).require_grad());
        let positions = vector((0..self.tokens as i64).map(|token| token * 7919 % 100_003 - 3), DType::I64, device);
        let outputs: [_; 2] =
            self.rotary(&gains, device).forward(inputs[0].clone().neg(), inputs[1].clone(), positions).into();
        let term = |side: usize| (outputs[side].clone() * heads(side, 2).tensor(device, dtype)).sum();
        let all = (0..2).filter(|&side| used[side]).map(term).reduce(|sum, term| sum + term).unwrap().backward();
        let sides = || (0..2).filter(|&side| used[side]);
        let of_gains = sides().filter(|&side| self.norms[side]).map(|side| Array::of(gains[side].grad(&all).unwrap()));
        let of_inputs = sides().map(|side| Array::of(inputs[side].grad(&all).unwrap()));
        outputs.iter().cloned().map(Array::of).chain(of_inputs).chain(of_gains).collect()
    }

    /// Against Burn's ops in f64. Each result is rounded once.
    #[track_caller]
    fn verify(self, device: &Device, dtype: DType, used: [bool; 2]) {
        let expected = self.results(&Device::flex().autodiff(), [dtype, DType::F64], used);
        let bits = match dtype {
            DType::BF16 => 8,
            DType::F16 => 11,
            _ => 19,
        };
        for (number, (got, expected)) in self.results(device, [dtype; 2], used).iter().zip(&expected).enumerate() {
            let error = relative_error(got, expected);
            assert!(error <= 2f64.powi(-bits), "{self:?} in {dtype:?}: result {number} is off by {error}");
        }
    }
}

fn each_setting(target: &Target) {
    let settings = [
        PLAIN,
        Setting { tokens: 300, heads: [2, 1], size: 24, pairs: 12, norms: [true; 2], ..PLAIN },
        Setting { size: 71, pairs: 18, norms: [false, true], ..PLAIN },
        Setting { size: 40, pairs: 5, is_interleaved: true, norms: [true, false], ..PLAIN },
        Setting { tokens: 1, size: 7, pairs: 0, norms: [true; 2], ..PLAIN },
    ];
    for (setting, &dtype) in settings.into_iter().zip(target.dtypes().iter().cycle()) {
        let ((), kernels) = launched(target, || setting.verify(&target.device, dtype, [true; 2]));
        let own: Vec<_> = kernels.into_iter().filter(|name| name.starts_with("attention_rotary")).collect();
        assert_eq!(own, ["attention_rotary", "attention_rotary_backward"]);
    }
}

fn one_output_is_enough(target: &Target) {
    for used in [[true, false], [false, true]] {
        Setting { norms: [true; 2], ..PLAIN }.verify(&target.device, DType::F32, used);
    }
}

fn under_checkpointing(target: &Target) {
    Setting { norms: [true; 2], ..PLAIN }.verify(
        &target.device.clone().gradient_checkpointing(),
        DType::F32,
        [true; 2],
    );
}

/// An f32 model fills a cache of f16, whose step has a spare token.
fn appends_in_the_same_launch(target: &Target) {
    let (device, setting) =
        (target.plain_device(), Setting { tokens: 21, size: 16, pairs: 6, norms: [true; 2], ..PLAIN });
    let gains = [4, 5].map(|seed| Array::random(&[16], seed).tensor(&device, DType::F32));
    let rotary = setting.rotary(&gains, &device).cast(DType::F16);
    let [q, k, v] = [(4, 16), (2, 16), (2, 24)]
        .map(|(heads, size)| Array::random(&[21, heads, size], size as u64).tensor::<3>(&device, DType::F32));
    let mut cache =
        KvCacheConfig::new(2, 2, 16, 8).with_value_size(Some(24)).with_dtype(DType::F16).init(&device).unwrap();
    let [first, second, third] = [(); 3].map(|()| cache.open());
    let step = cache.reserve(&[(first, 20), (second, 1)]).unwrap();
    cache.free(second).unwrap();
    cache.truncate(first, 0).unwrap();
    cache.reserve_into(&step, &[(third, 3), (first, 17)]).unwrap();

    let heads = [q.clone(), k.clone(), v.clone()];
    let (fused, kernels) = launched(target, || rotary.forward_cached(heads, step.positions(), &step, 0).unwrap());
    assert_eq!(kernels, ["attention_rotary"]);
    let (q, k) = rotary.forward(q, k, step.positions());
    step.write(1, k, v.cast(DType::F16)).unwrap();
    let attention = target.forced(Attention::new().mask(Mask::causal()));
    let [got, expected] =
        [(fused, 0), (q, 1)].map(|(q, layer)| Array::of(attention.forward_cached(q, &step.keys(layer).unwrap())));
    assert_equal(&got, &expected);
}

fn turns_as_its_formula_says(_: &Target) {
    let device = Device::flex();
    let (heads, quarter_turn) =
        (Tensor::<3>::from_data([[[1.0, 2.0, 3.0, 4.0, 5.0]]], &device), std::f32::consts::FRAC_PI_2);
    let rotary =
        Rotary::new(Tensor::from_data([quarter_turn, 0.0], &device)).key_norm(Tensor::full([5], 8.0, &device), 5.0);
    for (is_interleaved, turned) in [(false, [-3.0, 2.0, 1.0, 4.0, 5.0]), (true, [-2.0, 1.0, 3.0, 4.0, 5.0])] {
        let (q, k) = rotary.clone().interleaved(is_interleaved).forward(
            heads.clone(),
            heads.clone(),
            vector([1], DType::I32, &device),
        );
        let expected = Array { shape: vec![1, 1, 5], values: turned.into() };
        assert!(relative_error(&Array::of(q), &expected) < 1e-6 && relative_error(&Array::of(k / 2), &expected) < 1e-6);
    }
}

fn mistakes_are_named(_: &Target) {
    let device = Device::flex();
    let (ones, heads) = (|len| Tensor::<1>::ones([len], &device), Tensor::<3>::ones([2, 1, 16], &device));
    let mistakes = [
        (Rotary::new(ones(9)), 2, "9 frequencies for heads of 16"),
        (Rotary::new(ones(8)), 3, "there are 3 positions"),
        (Rotary::off().interleaved(true), 2, "nothing turns"),
        (Rotary::off().key_norm(ones(8), 1e-6), 2, "8 gains"),
        (Rotary::off().query_norm(ones(16), f64::NAN), 2, "an epsilon of NaN"),
        (Rotary::off().cast(DType::I32), 2, "I32 is not a float type"),
    ];
    for (rotary, tokens, words) in mistakes {
        let error =
            rotary.try_forward(heads.clone(), heads.clone(), vector(0..tokens, DType::I32, &device)).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    let mut cache = KvCacheConfig::new(1, 1, 16, 1).init(&device).unwrap();
    let batch = [(cache.open(), 2)];
    let step = cache.reserve(&batch).unwrap();
    let error = Rotary::off()
        .cast(DType::F16)
        .forward_cached([(); 3].map(|()| heads.clone()), step.positions(), &step, 0)
        .unwrap_err();
    assert!(matches!(&error, CacheError::Attention(own) if own.to_string().contains("the cache is F32")), "{error}");
}
