//! Running both passes, and what can be read afterwards if a launch fails.

use super::{child, output_of, trial};
use crate::{
    harness::{as_batch, as_pack, warnings},
    large_rule::LargeRule,
};
use burn::tensor::{Bool, DType, Device, Int, Tensor};
use burn_flash_attention::{
    Attention, CachedKeys, Engine, KvCacheConfig, Mask, Packing, Precision, Score, lookup, param, rule::Position, sum,
};
use libtest_mimic::Trial;

/// The tokens of a prefill that is too large for the decode kernel, so that it compiles a second one.
const CHUNK: usize = 1100;

pub const ALL_RESULTS: &str = "out lse dq dk dv";
/// What may stand before the name of a variant.
const FORMS: [&str; 3] = ["packed", "split", "short"];
const PACKED_TOKENS: usize = 1 << 16;

fn variant(name: &str, tokens: usize, device: &Device) -> Attention {
    let causal = Attention::new().mask(Mask::causal());
    match name {
        "full" => Attention::new(),
        "causal" | "f32" | "f16" => causal,
        "documents" => causal.mask(Mask::documents(Tensor::<2, Int>::empty([1, tokens], device))),
        "padding" => Attention::new().mask(Mask::hide(Tensor::empty([1, 1, 1, tokens], device))),
        "window" => causal.mask(Mask::last_keys(300)),
        "alibi" => causal.score(Score::alibi(Tensor::empty([4], device))),
        "softcap" => causal.score(Score::softcap(50.0)),
        "learned_table" => {
            let table = lookup(Tensor::<2>::empty([4, 257], device).require_grad());
            causal.score(Score::from_fn(|score, at| score + table.at((at.head, at.distance.clamp(-128, 128) + 128))))
        }
        "second_product" => {
            let [a, b] = [(); 2].map(|()| lookup(Tensor::<2>::empty([1024, 256], device).require_grad()));
            let product = |at: Position| sum(256, |i| a.at((at.q, i)) * b.at((at.kv, i)));
            causal.score(Score::from_fn(|score, at| score.erf() + product(at).atan()))
        }
        "bias" => causal.bias(Tensor::empty([1, 4, tokens, tokens], (device, DType::BF16))),
        "dropout" => causal.dropout(0.1),
        "deterministic" => causal.deterministic(true),
        "every_operation" => {
            let flags = lookup(Tensor::<1, Bool>::empty([9], device));
            let mask = Mask::keep(|at| {
                let (a, b) = (-at.q.abs() / param(3) % 5, (!at.kv << 1 >> at.head & 7 | 1 ^ at.batch).clamp(0, 9) * 2);
                (a.lt(b) ^ flags.at(b)).eq(a.le(0) & !b.eq(1) | flags.at(a).select(param(true), b.float().int().gt(2)))
            });
            causal.mask(mask).score(Score::from_fn(|score, at| {
                let chain = score.exp().ln().log2().sqrt().tanh().sin().cos().recip().abs();
                (chain - score.floor() / at.q.float().log2().powf(0.5)).clamp(-1.0, 1.0)
            }))
        }
        _ => {
            let rule = LargeRule::ALL.into_iter().find(|rule| rule.name() == name).expect("there is such a variant");
            let learned =
                rule.learned_shapes(4, 1024).into_iter().map(|shape| Tensor::empty(shape, device).require_grad());
            rule.attention(learned.collect(), 1024)
        }
    }
}

/// Prints which results can be read.
pub fn run(engine: &str, name: &str, [size, value_size]: [usize; 2]) {
    let (form, name) = name.split_once('_').filter(|(form, _)| FORMS.contains(form)).unwrap_or(("", name));
    let is_packed = form == "packed";
    let device = Device::default().autodiff();
    let engine = match engine {
        "hopper" => Engine::Hopper,
        "ampere" => Engine::Ampere,
        _ => Engine::Portable,
    };
    let dtype = match name {
        "f32" => DType::F32,
        "f16" => DType::F16,
        _ => DType::BF16,
    };
    // Only with many tiles is none of them split.
    let (batch, length) = match form {
        "packed" => (1, PACKED_TOKENS),
        "split" => (1, 1024),
        "short" => (64, 64),
        _ => (64, 1024),
    };
    let empty = |heads, size| Tensor::<4>::empty([batch, heads, length, size], (&device, dtype));
    let leaves = [empty(4, size), empty(2, size), empty(2, value_size)].map(Tensor::require_grad);
    let [q, k, v] = leaves.clone();
    let attention = variant(name, length, &device).engine(engine);
    let (out, lse) = match is_packed {
        true => {
            let [q, k, v] = [q, k, v].map(as_pack);
            as_batch(attention.forward_packed_with_lse(
                q,
                k,
                v,
                &Packing::offsets(Tensor::empty([PACKED_TOKENS / 1024 + 1], &device)),
            ))
        }
        false => attention.forward_with_lse(q, k, v),
    };
    let gradients = crate::backward_from::seeded(out.clone(), empty(4, value_size).inner()).backward();
    let [dq, dk, dv] = leaves.each_ref().map(|leaf| leaf.grad(&gradients).unwrap().try_into_data().is_ok());
    let are_read = [out.try_into_data().is_ok(), lse.try_into_data().is_ok(), dq, dk, dv];
    let names = ALL_RESULTS.split(' ').zip(are_read).filter(|(_, is_read)| *is_read).map(|(name, _)| name);
    println!("{}", names.collect::<Vec<_>>().join(" "));
    assert!(leaves.into_iter().all(|leaf| leaf.try_into_data().is_ok()), "an input is lost");
    // The device's thread must not still be compiling when the process exits.
    let _ = device.sync();
}

/// Runs the kernels for one query and for many, on pages. Prints whether their results can be read.
pub fn run_cached(name: &str, [size, value_size]: [usize; 2]) {
    let (device, dtype) = (Device::default(), if name == "f32" { DType::F32 } else { DType::BF16 });
    let [k, v] = [size, value_size].map(|size| Tensor::<4>::empty([64, 1, 16, size], (&device, dtype)));
    let keys = CachedKeys::paged(k, v, Tensor::empty([1, 1024], &device), Tensor::empty([1], &device));
    let attend = |tokens: usize| {
        variant(name, 1024, &device).forward_cached(Tensor::empty([tokens, 4, size], (&device, dtype)), &keys)
    };
    println!("{}", [1, CHUNK].map(attend).into_iter().all(|out| out.try_into_data().is_ok()));
    let _ = device.sync();
}

/// The same as [`run_cached`], on an FP8 cache.
pub fn run_fp8_cached([size, value_size]: [usize; 2]) {
    let device = Device::default();
    let config = KvCacheConfig::new(1, 1, size, 128).with_values_in_keys((value_size < size).then_some(value_size));
    let mut cache = config.with_page_size(16).with_dtype(DType::BF16).with_fp8(Some(true)).init(&device).unwrap();
    let sequence = cache.open();
    let empty = |shape: [usize; 3]| Tensor::empty(shape, (&device, DType::BF16));
    let attend = |tokens: usize| {
        let step = cache.reserve(&[(sequence, tokens)]).unwrap();
        step.write(0, empty([tokens, 1, size]), empty([tokens, 1, value_size])).unwrap();
        Attention::new().mask(Mask::causal()).forward_cached(empty([tokens, 4, size]), &step.keys(0).unwrap())
    };
    println!("{}", [CHUNK, 1].map(attend).into_iter().all(|out| out.try_into_data().is_ok()));
    let _ = device.sync();
}

/// Prints whether the output of a forward pass in eight bits can be read.
pub fn run_fp8(name: &str, size: usize) {
    let device = Device::default();
    let x = Tensor::<4>::empty([64, 4, 1024, size], (&device, DType::BF16));
    let out = variant(name, 1024, &device).precision(Precision::Fp8).forward(x.clone(), x.clone(), x);
    println!("{}", out.try_into_data().is_ok());
    let _ = device.sync();
}

/// Decodes with each variant, from the same keys and so with the same schedule. Prints which results can be read.
pub fn decode_in_turn(names: [&str; 2]) {
    let device = Device::default();
    let pool = || Tensor::<4>::empty([1, 1, 4096, 64], (&device, DType::BF16));
    let keys = CachedKeys::contiguous(pool(), pool(), Tensor::empty([1], &device));
    let q = Tensor::<3>::empty([1, 4, 64], (&device, DType::BF16));
    println!(
        "{:?}",
        names.map(|name| variant(name, 1024, &device).forward_cached(q.clone(), &keys).try_into_data().is_ok())
    );
    let _ = device.sync();
}

/// Prints what is logged by calls on tensor cores, by those that fall to the portable engine, and by one that asks for it.
pub fn print_fallbacks() {
    let device = Device::default();
    let attend = |attention: Attention, size: usize, dtype: DType| {
        let x = Tensor::<4>::empty([1, 1, 64, size], (&device, dtype));
        attention.forward(x.clone(), x.clone(), x).try_into_data().unwrap();
    };
    let heard = warnings(|| {
        attend(Attention::new(), 64, DType::F32);
        attend(Attention::new().engine(Engine::Portable), 320, DType::BF16);
        (0..2).for_each(|_| attend(Attention::new(), 640, DType::BF16));
        attend(Attention::new().precision(Precision::Exact), 64, DType::F32);
    });
    println!("{}", heard.join("\n"));
    let _ = device.sync();
}

fn fallback_is_reported_once() {
    let [heard, _] = output_of(&mut child(89, "fallbacks"));
    let lines: Vec<_> = heard.lines().collect();
    assert!(matches!(lines[..], [wide, exact] if wide.contains("not 640") && exact.contains("no exact")), "{heard}");
    let [heard, _] = output_of(&mut child(75, "fallbacks"));
    assert!(heard.lines().count() == 1 && heard.contains("predate compute capability 8.0"), "{heard}");
}

fn failed_launch_is_no_result(engine: &str) {
    let own = |pass: &str| format!("attention_{engine}_{pass}");
    let still_readable = [
        ("attention_classify_cells".into(), ""),
        ("attention_list_tiles".into(), ""),
        (own("forward"), ""),
        ("attention_preprocess".into(), "out lse"),
        (own("backward"), "out lse"),
        (own("postprocess"), "out lse dk dv"),
    ];
    for (kernel, expected) in still_readable {
        let [readable, _] = output_of(child(90, &format!("{engine} documents 64")).env("NULL_CUDA_REFUSE", &kernel));
        assert_eq!(readable, expected, "without {kernel}");
    }
    let without = |work: &str, kernel: &str| output_of(child(90, work).env("NULL_CUDA_REFUSE", kernel))[0].clone();
    assert_eq!(without(&format!("{engine} packed_causal 64"), "attention_schedule"), "");
    assert_eq!(without(&format!("{engine} split_full 64"), &own("postprocess")), "out lse");
    if engine == "ampere" {
        for kernel in ["schedule", "ampere_decode", "hopper_forward", "combine"] {
            assert_eq!(without("cached causal 64", &format!("attention_{kernel}")), "false", "without {kernel}");
        }
        let mut refused_once = child(90, "decode causal causal");
        refused_once.env("NULL_CUDA_REFUSE", "attention_ampere_decode").env("NULL_CUDA_REFUSALS", "1");
        assert_eq!(output_of(&mut refused_once)[0], "[false, true]", "a failure outlasts its call");
    }
}

pub fn trials() -> Vec<Trial> {
    let trials = ["hopper", "ampere"].map(|engine| {
        trial(&format!("failed_launch_is_no_result::{engine}"), move || failed_launch_is_no_result(engine))
    });
    trials.into_iter().chain([trial("fallback_is_reported_once", fallback_is_reported_once)]).collect()
}
