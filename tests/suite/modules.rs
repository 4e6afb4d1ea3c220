//! The ready modules: against Burn's own, and against each other.

use crate::harness::{
    Array, Target, assert_equal, assert_models_agree, copy_into, gradients_of, launched, panic_message, relative_error,
    vector, warnings, weights_of,
};
use burn::{
    config::Config,
    module::{Module, Param},
    nn::{Linear, activation::ActivationConfig, attention as burns, transformer as burns_transformer},
    tensor::{Bool, DType, Device, Tensor, TensorData},
};
use burn_flash_attention::{
    Attention, KvCacheConfig, Mask, Packing, Precision,
    nn::{
        GroupedQueryAttentionConfig, MhaInput, MultiHeadAttention, MultiHeadAttentionConfig,
        MultiHeadLatentAttentionConfig, TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
    },
};

tests! {
    Models: multi_head_equals_burns, encoder_equals_burns, grouped_query_on_a_batch_a_pack_and_a_cache, latent_on_a_pack_and_a_cache;
    All: grouped_query_takes_the_dropout_of_its_attention;
    Host: configs_and_records_go_both_ways, dropout_follows_the_training_flag, overridden_settings_are_reported, row_with_no_key_gives_the_bias,
        biases_of_many_rows_learn_as_burns, rotary_positions_turn_the_halves, positions_of_its_own, tree_of_drafts, cache_of_another_type,
        latent_with_gains_in_f32, mistakes_are_named;
}

pub const WIDTH: usize = 16;

pub fn input<const D: usize>(shape: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    Array::random(&shape, seed).tensor(device, DType::F32)
}

pub fn hidden<const D: usize>(
    shape: [usize; D],
    is_hidden: impl Fn([usize; D]) -> bool,
    device: &Device,
) -> Tensor<D, Bool> {
    let flags = Array::from_fn(shape, |index| f64::from(is_hidden(index))).values.into_iter().map(|flag| flag > 0.0);
    Tensor::from_data(TensorData::new(flags.collect(), shape), device)
}

/// The output, and the gradients of all weights.
pub fn results(module: &impl Module, out: Tensor<3>) -> [Array; 2] {
    let gradients = (out.clone() * input(out.dims(), 9, &out.device())).backward();
    [Array::of(out), gradients_of(module, &gradients)]
}

#[track_caller]
pub fn assert_results_agree(target: &Target, got: [Array; 2], expected: [Array; 2]) {
    got.iter().zip(&expected).for_each(|(got, expected)| assert_models_agree(target, got, expected));
}

/// The rows fall into groups, or are a prime number.
fn biases_of_many_rows_learn_as_burns(target: &Target) {
    let theirs = burns::MultiHeadAttentionConfig::new(WIDTH, 2).with_dropout(0.0).init(&target.device);
    let ours = MultiHeadAttention::from(theirs.clone());
    for shape in [[3, 100, WIDTH], [1, 257, WIDTH]] {
        let x = input(shape, 1, &target.device);
        let expected = theirs.forward(burns::MhaInput::self_attn(x.clone())).context;
        let got = ours.forward(MhaInput::self_attn(x)).context;
        assert_results_agree(target, results(&ours, got), results(&theirs, expected));
    }
}

/// Burn's module runs on Flex, and ours loads its record.
fn multi_head_equals_burns(target: &Target) {
    let host = Target::reference().device;
    for is_quiet in [false, true] {
        let tensors = |device: &Device| {
            (input([2, 5, WIDTH], 1, device), input([2, 7, WIDTH], 2, device), input([2, 7, WIDTH], 3, device))
        };
        let masks = |device: &Device| {
            (
                hidden([2, 7], |[batch, key]| key >= 7 - 3 * batch, device),
                hidden([2, 5, 7], |[batch, query, key]| key > query + batch, device),
            )
        };
        let theirs = burns::MultiHeadAttentionConfig::new(WIDTH, 2)
            .with_dropout(0.0)
            .with_quiet_softmax(is_quiet)
            .with_key_bias(false)
            .init(&host);
        let config =
            MultiHeadAttentionConfig::new(WIDTH, 2).with_dropout(0.0).with_quiet_softmax(is_quiet).with_key_bias(false);
        let ours = copy_into(config.init(&target.device), &theirs);

        let ((q, k, v), (padding, pairs)) = (tensors(&host), masks(&host));
        let expected = theirs.forward(burns::MhaInput::new(q, k, v).mask_pad(padding).mask_attn(pairs)).context;
        let ((q, k, v), (padding, pairs)) = (tensors(&target.device), masks(&target.device));
        let got = ours.forward(MhaInput::new(q, k, v).mask_pad(padding).mask_attn(pairs)).context;
        assert_results_agree(target, results(&ours, got), results(&theirs, expected));
    }
}

/// Ours is converted from a live module, and gets its causal mask as a rule. The activation is tanh. Burn's GELU
/// differs between backends in the fourth digit, and at ReLU's kink a rounding to TF32 can switch a gradient on or off.
fn encoder_equals_burns(target: &Target) {
    let host = Target::reference().device;
    for norm_first in [false, true] {
        let theirs = burns_transformer::TransformerEncoderConfig::new(WIDTH, 2 * WIDTH, 2, 2)
            .with_dropout(0.0)
            .with_norm_first(norm_first)
            .with_activation(ActivationConfig::Tanh)
            .init(&host);
        weights_of(&theirs);
        let ours = TransformerEncoder::from(theirs.clone()).fork(&target.device);
        let padding = |device: &Device| hidden([2, 8], |[batch, key]| key >= 8 - 3 * batch, device);

        let causal = hidden([2, 8, 8], |[_, query, key]| key > query, &host);
        let expected = theirs.forward(
            burns_transformer::TransformerEncoderInput::new(input([2, 8, WIDTH], 1, &host))
                .mask_pad(padding(&host))
                .mask_attn(causal),
        );
        let own =
            TransformerEncoderInput::new(input([2, 8, WIDTH], 1, &target.device)).mask_pad(padding(&target.device));
        let (got, kernels) = launched(target, || ours.forward(own.attention(Attention::new().mask(Mask::causal()))));
        assert_results_agree(target, results(&ours, got), results(&theirs, expected));
        let count =
            |end: &str| kernels.iter().filter(|name| name.starts_with("attention_") && name.ends_with(end)).count();
        // The layers share a table. Tensor cores need none for so few tokens.
        let expected = if target.engine.is_some() { [2, usize::from(!target.is_gpu)] } else { [0, 0] };
        assert_eq!([count("_forward"), count("_list_tiles")], expected);
    }
}

fn configs_and_records_go_both_ways(target: &Target) {
    assert_eq!(MultiHeadAttentionConfig::new(8, 2).to_string(), burns::MultiHeadAttentionConfig::new(8, 2).to_string());
    let theirs = burns_transformer::TransformerEncoderConfig::new(8, 12, 2, 2);
    assert_eq!(TransformerEncoderConfig::new(8, 12, 2, 2).to_string(), theirs.to_string());

    let config =
        TransformerEncoderConfig::load_binary(theirs.clone().with_norm_first(true).to_string().as_bytes()).unwrap();
    assert!(config.init(&target.device).layers[1].norm_first);
    let first = theirs.init(&target.device);
    let back = copy_into(theirs.init(&target.device), &copy_into(config.init(&target.device), &first));
    assert_equal(&weights_of(&back), &weights_of(&first));
}

fn dropout_follows_the_training_flag(target: &Target) {
    let module = MultiHeadAttentionConfig::new(WIDTH, 2).with_dropout(0.5).init(&target.device);
    let x = input([1, 20, WIDTH], 1, &target.device);
    let run =
        |module: &MultiHeadAttention, x: &Tensor<3>| Array::of(module.forward(MhaInput::self_attn(x.clone())).context);
    assert_ne!(run(&module, &x), run(&module, &x));
    assert_equal(&run(&module.clone().freeze(), &x), &run(&module.valid(), &x.inner()));
}

fn grouped_query_takes_the_dropout_of_its_attention(target: &Target) {
    let module = GroupedQueryAttentionConfig::new(WIDTH, 2, 1).init(&target.device);
    let plain = target.forced(causal().precision(Precision::F16));
    let (x, dropping) = (input([1, 6, WIDTH], 1, &target.device), plain.clone().dropout(0.9));
    let packing = Packing::lengths(vector([6], DType::I32, &target.device));
    let packed = |attention: &Attention| {
        Array::of(module.forward_packed(x.clone().squeeze_dim(0), packing.positions(6), &packing, attention))
    };
    let kept = Array::of(module.forward(x.clone(), &plain));
    assert!(relative_error(&Array::of(module.forward(x.clone(), &dropping)), &kept) > 0.1);
    assert!(relative_error(&packed(&dropping), &packed(&plain)) > 0.1);
    assert!(relative_error(&Array::of(module.valid().forward(x.inner(), &dropping)), &kept) < 1e-2);
}

fn overridden_settings_are_reported(target: &Target) {
    let (device, x) = (&target.device, input([1, 6, WIDTH], 1, &target.device));
    let grouped = GroupedQueryAttentionConfig::new(WIDTH, 2, 1).with_dropout(0.25).init(device);
    let encoder = TransformerEncoderConfig::new(WIDTH, WIDTH, 2, 2).with_dropout(0.0).init(device);
    let heard = warnings(|| {
        for rate in [0.0, 0.25, 0.5, 0.5] {
            let _ = grouped.forward(x.clone(), &causal().dropout(rate));
        }
        let _ = encoder.forward(TransformerEncoderInput::new(x.clone()).attention(causal().dropout(0.75)));
        let _ = MultiHeadAttentionConfig::new(WIDTH, 2).with_min_float(-3.0).init(device);
    });
    let expected = ["dropout of 0.25, and not the 0.5", "dropout of 0, and not the 0.75", "`min_float` of -3"];
    assert!(heard.len() == 3 && heard.iter().zip(expected).all(|(said, part)| said.contains(part)), "{heard:?}");
    let message = panic_message(|| grouped.forward(x.clone(), &causal().dropout(1.5)));
    assert!(message.contains("the dropout is 1.5"), "{message}");
}

fn row_with_no_key_gives_the_bias(target: &Target) {
    let module = MultiHeadAttentionConfig::new(WIDTH, 2).init(&target.device);
    let out = module.forward(MhaInput::self_attn(input([1, 1, WIDTH], 1, &target.device)).mask_pad(hidden(
        [1, 1],
        |_| true,
        &target.device,
    )));
    assert_eq!(Array::of(out.context).values, Array::of(module.output.bias.unwrap().val()).values);
}

pub fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

/// Two sequences: each alone on Flex, both in a pack, and both decoded after a prompt.
fn grouped_query_on_a_batch_a_pack_and_a_cache(target: &Target) {
    let (host, device) = (Target::reference().plain_device(), target.plain_device());
    let config = GroupedQueryAttentionConfig::new(WIDTH, 4, 2).with_head_size(Some(8)).with_qkv_bias(true);
    let on_host = config.init(&host);
    let module = copy_into(config.init(&device), &on_host);
    let x = input([24, WIDTH], 1, &host);
    let alone = [(0, 5), (5, 19)].map(|(first, length)| {
        on_host.forward(x.clone().narrow(0, first, length).unsqueeze(), &causal()).squeeze_dim(0)
    });
    let expected: Tensor<2> = Tensor::cat(alone.into(), 0);

    let packing = Packing::lengths(vector([5, 19], DType::I32, &device));
    let packed = module.forward_packed(x.clone().to_device(&device), packing.positions(24), &packing, &causal());
    assert_models_agree(target, &Array::of(packed), &Array::of(expected.clone()));

    let mut cache = KvCacheConfig::new(1, 2, 8, 3).init(&device).unwrap();
    let (first, second) = (cache.open(), cache.open());
    let steps: [(_, Vec<i64>); 3] =
        [([3, 17], (0..3).chain(5..22).collect()), ([1, 1], vec![3, 22]), ([1, 1], vec![4, 23])];
    for ([of_first, of_second], rows) in steps {
        let (step, rows) =
            (cache.reserve(&[(first, of_first), (second, of_second)]).unwrap(), vector(rows, DType::I32, &host));
        let got = on_host.forward_cached(x.clone().select(0, rows.clone()), &step, 0, &causal()).unwrap();
        assert_models_agree(target, &Array::of(got), &Array::of(expected.clone().select(0, rows)));
    }
}

/// With identities for projections, the second token's weight on the first follows from one angle.
fn rotary_positions_turn_the_halves(target: &Target) {
    let device = target.plain_device();
    let mut module = GroupedQueryAttentionConfig::new(4, 1, 1).with_rope_theta(4.0).init(&device);
    let identity = Linear { weight: Param::from_tensor(Tensor::eye(4, &device)), bias: None };
    [module.query, module.key, module.value, module.output] = [(); 4].map(|()| identity.clone());
    // Channels 1 and 3 are a pair, which turns by 4^(-1/2) for each position.
    let out = module
        .forward(Tensor::from_data([[[0.0, 0.0, 0.0, 1.0], [0.0, 1.0, 0.0, 0.0]]], &device), &causal().scale(1.0));
    let weight = 1.0 / (1.0 + (1.0 - 0.5f64.sin()).exp());
    assert_models_agree(
        target,
        &Array::of(out),
        &Array { shape: vec![1, 2, 4], values: vec![0.0, 0.0, 0.0, 1.0, 0.0, 1.0 - weight, 0.0, weight] },
    );
}

/// Only the differences of positions count, and without rotation none does.
fn positions_of_its_own(target: &Target) {
    let (device, config) = (target.plain_device(), GroupedQueryAttentionConfig::new(WIDTH, 2, 1));
    let (module, x) = (config.init(&device), input([2, 4, WIDTH], 1, &device));
    let still = copy_into(config.with_rotary_size(Some(0)).init(&device), &module);
    let at = |positions: [[i32; 4]; 2]| {
        Array::of(module.forward_at(x.clone(), Tensor::from_data(positions, &device), &causal()))
    };
    assert_models_agree(target, &at([[0, 1, 2, 3], [7, 8, 9, 10]]), &Array::of(module.forward(x.clone(), &causal())));
    assert_models_agree(target, &at([[0; 4], [5; 4]]), &Array::of(still.forward(x.clone(), &causal())));
    assert!(relative_error(&at([[0; 4]; 2]), &at([[0, 1, 2, 3]; 2])) > 1e-3);
}

/// Each node gets what its own branch would, and so does the token after the accepted one.
fn tree_of_drafts(target: &Target) {
    let device = target.plain_device();
    let module = GroupedQueryAttentionConfig::new(WIDTH, 2, 1).with_qk_norm(Some(1e-6)).init(&device);
    let x = input([20, WIDTH], 1, &device);
    let rows = |rows: Vec<i64>| x.clone().select(0, vector(rows, DType::I32, &device));
    let last_of = |branch: &[i64]| {
        let text = rows((0..14).chain(branch.iter().copied()).collect());
        module.forward(text.unsqueeze(), &causal()).narrow(1, 13 + branch.len(), 1).squeeze_dim::<2>(0)
    };
    let mut cache = KvCacheConfig::new(1, 1, 8, 2).init(&device).unwrap();
    let sequence = cache.open();
    module.forward_cached(rows((0..14).collect()), &cache.reserve(&[(sequence, 14)]).unwrap(), 0, &causal()).unwrap();

    let tree =
        Attention::new().mask(crate::catalogue::tree_attention(&[None, None, Some(0), Some(1), Some(3)], &device));
    let (step, depths) = (cache.reserve(&[(sequence, 5)]).unwrap(), vector([14, 14, 15, 15, 16], DType::I32, &device));
    let got = module.forward_cached_at(rows((14..19).collect()), depths, &step, 0, &tree).unwrap();
    let branches: [&[i64]; 5] = [&[14], &[15], &[14, 16], &[15, 17], &[15, 17, 18]];
    assert_models_agree(target, &Array::of(got), &Array::of(Tensor::cat(branches.map(last_of).into(), 0)));

    cache.keep_branch(sequence, 14, &[1, 3, 4]).unwrap();
    let got = module.forward_cached(rows(vec![19]), &cache.reserve(&[(sequence, 1)]).unwrap(), 0, &causal()).unwrap();
    assert_models_agree(target, &Array::of(got), &Array::of(last_of(&[15, 17, 18, 19])));
}

fn cache_of_another_type(target: &Target) {
    let device = target.plain_device();
    let (module, x) = (GroupedQueryAttentionConfig::new(WIDTH, 2, 1).init(&device), input([6, WIDTH], 1, &device));
    let mut cache = KvCacheConfig::new(1, 1, 8, 1).with_dtype(DType::F16).init(&device).unwrap();
    let prompt = [(cache.open(), 6)];
    let got = module.forward_cached(x.clone(), &cache.reserve(&prompt).unwrap(), 0, &causal()).unwrap();
    assert_eq!(got.dtype(), DType::F32);
    let error =
        relative_error(&Array::of(got), &Array::of(module.forward(x.unsqueeze(), &causal()).squeeze_dim::<2>(0)));
    assert!(error < 2f64.powi(-10), "off by {error}");
}

fn mistakes_are_named(target: &Target) {
    let device = &target.device;
    let (multi_head, grouped) = (
        MultiHeadAttentionConfig::new(WIDTH, 2).init(device),
        GroupedQueryAttentionConfig::new(WIDTH, 2, 1).init(device),
    );
    let mut cache = KvCacheConfig::new(1, 1, 8, 1).init(device).unwrap();
    let prompt = [(cache.open(), 2)];
    let step = cache.reserve(&prompt).unwrap();
    let keys = input([1, 2, WIDTH], 1, device);
    let plain = || GroupedQueryAttentionConfig::new(WIDTH, 2, 1);
    let messages = [
        (panic_message(|| grouped.forward(Tensor::empty([2, 0, WIDTH], device), &causal())), "pass at least one token"),
        (panic_message(|| MultiHeadAttentionConfig::new(10, 4).init(device)), "`n_heads` is 4 and `d_model` is 10"),
        (panic_message(|| TransformerEncoderConfig::new(8, 8, 0, 1).init(device)), "`n_heads` is 0"),
        (
            panic_message(|| GroupedQueryAttentionConfig::new(12, 4, 3).init(device)),
            "`n_kv_heads` is 3 and `n_heads` is 4",
        ),
        (panic_message(|| GroupedQueryAttentionConfig::new(12, 4, 2).init(device)), "the head size is 3"),
        (panic_message(|| plain().with_rotary_size(Some(10)).init(device)), "10 channels would turn"),
        (panic_message(|| plain().with_qk_norm(Some(0.0)).init(device)), "`qk_norm` is 0"),
        (
            panic_message(|| plain().with_rotary_size(Some(0)).with_rotary_interleaved(Some(true)).init(device)),
            "leave one out",
        ),
        (
            panic_message(|| {
                grouped.forward_at(input([2, 3, WIDTH], 1, device), Tensor::zeros([3, 2], device), &causal())
            }),
            "the positions have [3, 2]",
        ),
        (
            panic_message(|| GroupedQueryAttentionConfig::new(8, 2, 2).with_rope_theta(-1.0).init(device)),
            "a positive `rope_theta`",
        ),
        (
            panic_message(|| {
                multi_head.forward(MhaInput::new(input([1, 2, 8], 1, device), keys.clone(), keys.clone()))
            }),
            "the query has shape [1, 2, 8], but the module's `d_model` is 16",
        ),
        (
            panic_message(|| grouped.forward_cached(input([3, WIDTH], 1, device), &step, 0, &causal())),
            "3 tokens, but there are 2 positions",
        ),
        (
            grouped.forward_cached(input([2, WIDTH], 1, device), &step, 0, &causal()).unwrap_err().to_string(),
            "run the model's `valid()`",
        ),
    ];
    for (message, expected) in messages {
        assert!(message.contains(expected), "{message}");
    }
}

fn latent_config() -> MultiHeadLatentAttentionConfig {
    let config = MultiHeadLatentAttentionConfig::new(WIDTH, 2).with_query_rank(Some(8)).with_latent_size(16);
    config.with_plain_size(8).with_rotary_size(8).with_value_size(8)
}

/// The whole module is on the target, and each of two sequences must come out as it does alone on Flex.
fn latent_on_a_pack_and_a_cache(target: &Target) {
    let (host, device) = (Target::reference().plain_device(), target.plain_device());
    let on_host = latent_config().init(&host);
    let (module, x) = (copy_into(latent_config().init(&device), &on_host), input([24, WIDTH], 1, &host));
    let alone = [(0, 5), (5, 19)].map(|(first, length)| {
        on_host.forward(x.clone().narrow(0, first, length).unsqueeze(), &causal()).squeeze_dim::<2>(0)
    });
    let (expected, x) = (Array::of(Tensor::cat(alone.into(), 0)), x.to_device(&device));

    let packing = Packing::lengths(vector([5, 19], DType::I32, &device));
    let packed = module.forward_packed(x.clone(), packing.positions(24), &packing, &causal());
    assert_models_agree(target, &Array::of(packed), &expected);
    let mut cache = module.cache_config(1, 3).init(&device).unwrap();
    let batch = [(cache.open(), 5), (cache.open(), 19)];
    let cached = module.forward_cached(x, &cache.reserve(&batch).unwrap(), 0, &causal()).unwrap();
    assert_models_agree(target, &Array::of(cached), &expected);
}

/// Checkpoints often keep their norms in f32 beside projections of 16 bits.
fn latent_with_gains_in_f32(target: &Target) {
    let device = target.plain_device();
    let (whole, x) = (latent_config().init(&device), input([6, WIDTH], 1, &device));
    let expected = Array::of(whole.forward(x.clone().unsqueeze(), &causal()).squeeze_dim::<2>(0));
    let mut module = whole;
    let always = [&mut module.query, &mut module.latent, &mut module.key_value, &mut module.output];
    for projection in always.into_iter().chain(&mut module.query_down) {
        projection.weight = Param::from_tensor(projection.weight.val().cast(DType::F16));
    }
    let (x, mut cache) = (x.cast(DType::F16), module.cache_config(1, 1).init(&device).unwrap());
    let batch = [(cache.open(), 6)];
    let cached = module.forward_cached(x.clone(), &cache.reserve(&batch).unwrap(), 0, &causal()).unwrap();
    for got in [module.forward(x.clone().unsqueeze(), &causal()).squeeze_dim(0), cached] {
        assert_eq!(got.dtype(), DType::F16);
        assert!(relative_error(&Array::of(got), &expected) < 1e-2);
    }
    module.key_value.weight = Param::from_tensor(module.key_value.weight.val().cast(DType::F32));
    let message = panic_message(|| module.forward_cached(x, &cache.reserve(&batch).unwrap(), 0, &causal()));
    assert!(message.contains("`key_value`: the input is F16 and the weight is F32"), "{message}");
}
