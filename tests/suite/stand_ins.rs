//! The decoder, cross attention, and decoding in the manner of Burn's modules, against Burn's own on Flex.

use crate::{
    harness::{Array, Target, assert_equal, assert_models_agree, copy_into, panic_message, vector, weights_of},
    modules::{WIDTH, assert_results_agree, causal, hidden, input, results},
};
use burn::{
    module::Module,
    nn::{activation::ActivationConfig, attention as burns, transformer as burns_transformer},
    tensor::{Bool, DType, Device, Tensor},
};
use burn_flash_attention::{
    Attention, Mask, Packing, Precision, Score,
    nn::{
        CrossAttentionCache, CrossAttentionConfig, MhaCache, MhaInput, MultiHeadAttention, TransformerDecoder,
        TransformerDecoderConfig, TransformerDecoderInput, TransformerEncoder, TransformerEncoderConfig,
        TransformerEncoderInput,
    },
};

tests! {
    Models: cross_attention_equals_burns, multi_head_decodes_as_burns;
    Host: decoder_equals_burns, decoder_decodes_as_burns, encoder_decodes_as_burns, encoder_takes_packs_and_rules,
        configs_and_records_go_both_ways, mistakes_are_named;
}

fn future(length: usize, device: &Device) -> Tensor<3, Bool> {
    hidden([2, length, length], |[_, query, key]| key > query, device)
}

/// Of 7 keys.
fn padding(device: &Device) -> Tensor<2, Bool> {
    hidden([2, 7], |[batch, key]| key >= 7 - 3 * batch, device)
}

/// The first `length` tokens of one text.
fn text(length: usize, device: &Device) -> Tensor<3> {
    input([2, 6, WIDTH], 1, device).narrow(1, 0, length)
}

#[track_caller]
fn assert_agree(target: &Target, got: Tensor<3>, expected: Tensor<3>) {
    assert_models_agree(target, &Array::of(got), &Array::of(expected));
}

fn cross_attention_equals_burns(target: &Target) {
    let (host, device) = (&Target::reference().device, &target.device);
    let theirs = burns::CrossAttentionConfig::new(WIDTH, 12, 4, 2, 8).with_dropout(0.0).with_quiet_softmax(true);
    let theirs = theirs.init(host);
    let config = CrossAttentionConfig::new(WIDTH, 12, 4, 2, 8).with_dropout(0.0).with_quiet_softmax(true);
    let (ours, context) = (copy_into(config.init(device), &theirs), |device| input([2, 7, 12], 2, device));
    let expected = theirs.forward(text(5, host), context(host), Some(padding(host)));
    let got = ours.forward(text(5, device), context(device), Some(padding(device)));
    assert_results_agree(target, results(&ours, got), results(&theirs, expected.clone()));

    let lengths = Attention::new().mask(Mask::key_lengths(vector([7, 4], DType::I32, device)));
    assert_agree(target, ours.forward_with(text(5, device), context(device), &lengths), expected.clone());
    let mut cache = CrossAttentionCache::new();
    for context in [context(device), context(device).zeros_like()] {
        assert_agree(
            target,
            ours.forward_cache(text(5, device), context, Some(padding(device)), &mut cache),
            expected.clone(),
        );
    }
}

/// With no mask, an earlier row keeps what it saw at its own step.
fn multi_head_decodes_as_burns(target: &Target) {
    let (host, device) = (&Device::flex(), &target.plain_device());
    let theirs = burns::MultiHeadAttentionConfig::new(WIDTH, 2).init(host);
    weights_of(&theirs);
    let ours = MultiHeadAttention::from(theirs.clone()).fork(device);
    let mut own = (MhaCache::autoregressive(), burns::MhaCache::autoregressive());
    let mut cross = (MhaCache::autoregressive_cross_attention(), burns::MhaCache::autoregressive_cross_attention());
    for length in 3..=5 {
        let expected = theirs.forward_cache(burns::MhaInput::self_attn(text(length, host)), &mut own.1);
        let got = ours.forward_cache(MhaInput::self_attn(text(length, device)), &mut own.0);
        assert_agree(target, got.context, expected.context);

        let memory = |seed, device| input([2, 7, WIDTH], seed, device);
        let given = burns::MhaInput::new(text(length, host), memory(2, host), memory(3, host));
        let expected = theirs.forward_cache(given.mask_pad(padding(host)), &mut cross.1);
        let given = MhaInput::new(text(length, device), memory(2, device), memory(3, device));
        assert_agree(
            target,
            ours.forward_cache(given.mask_pad(padding(device)), &mut cross.0).context,
            expected.context,
        );
    }
}

/// Its norms have random weights, so that none can stand in for another.
fn unlike<M: Module>(module: M) -> M {
    struct Noise(u64);
    impl burn::module::ModuleMapper for Noise {
        fn map_float<const D: usize>(
            &mut self,
            param: burn::module::Param<Tensor<D>>,
        ) -> burn::module::Param<Tensor<D>> {
            self.0 += 1;
            let value = param.val();
            burn::module::Param::from_tensor(
                (value.clone() + input(value.dims(), self.0, &value.device()) * 0.2).detach(),
            )
        }
    }
    module.map(&mut Noise(0))
}

fn decoders(norm_first: bool, device: &Device) -> (TransformerDecoder, burns_transformer::TransformerDecoder) {
    let config = burns_transformer::TransformerDecoderConfig::new(WIDTH, 2 * WIDTH, 2, 2).with_dropout(0.0);
    let theirs = unlike(config.with_norm_first(norm_first).with_activation(ActivationConfig::Tanh).init(device));
    (theirs.clone().into(), theirs)
}

/// Both inputs with all four masks.
fn decoder_inputs(
    length: usize,
    device: &Device,
) -> (TransformerDecoderInput, burns_transformer::TransformerDecoderInput) {
    macro_rules! masked {
        ($input:ty) => {
            <$input>::new(text(length, device), input([2, 7, WIDTH], 2, device))
                .target_mask_pad(hidden([2, length], |[batch, key]| key == batch + 1, device))
                .target_mask_attn(future(length, device))
                .memory_mask_pad(padding(device))
                .memory_mask_attn(hidden([2, length, 7], |[_, query, key]| key == query, device))
        };
    }
    (masked!(TransformerDecoderInput), masked!(burns_transformer::TransformerDecoderInput))
}

fn decoder_equals_burns(target: &Target) {
    for norm_first in [false, true] {
        let ((ours, theirs), (own, other)) = (decoders(norm_first, &target.device), decoder_inputs(6, &target.device));
        assert_results_agree(target, results(&ours, ours.forward(own)), results(&theirs, theirs.forward(other)));
    }
}

fn decoder_decodes_as_burns(target: &Target) {
    let device = &target.plain_device();
    for norm_first in [false, true] {
        let (ours, theirs) = decoders(norm_first, device);
        let mut caches = (ours.new_autoregressive_cache(), theirs.new_autoregressive_cache());
        for length in 2..=5 {
            let (own, other) = decoder_inputs(length, device);
            let got = ours.forward_autoregressive_inference(own, &mut caches.0);
            assert_agree(target, got, theirs.forward_autoregressive_inference(other, &mut caches.1));
        }

        // With rules for masks, and several new tokens at once.
        let given = |length| {
            TransformerDecoderInput::new(text(length, device), input([2, 7, WIDTH], 2, device))
                .target_attention(causal().score(Score::alibi(Tensor::from_data([0.5, 0.25], device))))
                .memory_attention(Attention::new().mask(Mask::keep(|at| at.kv.ne(at.q))))
        };
        let mut cache = ours.new_autoregressive_cache();
        for length in [1, 4, 6] {
            assert_agree(
                target,
                ours.forward_autoregressive_inference(given(length), &mut cache),
                ours.forward(given(length)),
            );
        }
    }
}

fn encoder_decodes_as_burns(target: &Target) {
    let device = &target.plain_device();
    for norm_first in [false, true] {
        let config = burns_transformer::TransformerEncoderConfig::new(WIDTH, 2 * WIDTH, 2, 2);
        let theirs = unlike(config.with_norm_first(norm_first).init(device));
        let ours = TransformerEncoder::from(theirs.clone());
        let mut caches = (ours.new_autoregressive_cache(), theirs.new_autoregressive_cache());
        for length in 2..=5 {
            let own = TransformerEncoderInput::new(text(length, device)).mask_attn(future(length, device));
            let other = burns_transformer::TransformerEncoderInput::new(text(length, device));
            let expected =
                theirs.forward_autoregressive_inference(other.mask_attn(future(length, device)), &mut caches.1);
            assert_agree(target, ours.forward_autoregressive_inference(own, &mut caches.0), expected);
        }
    }
}

/// Each layer has a window of its own.
fn encoder_takes_packs_and_rules(target: &Target) {
    let device = &target.plain_device();
    let theirs = unlike(burns_transformer::TransformerEncoderConfig::new(WIDTH, WIDTH, 2, 2).init(device));
    let (ours, x) = (TransformerEncoder::from(theirs.clone()), input([2, 7, WIDTH], 1, device));
    let (mut got, mut expected) = (x.clone(), x.clone());
    for (layer, reach) in [1, 3].into_iter().enumerate() {
        got = ours.layers[layer].forward_with(got, &Attention::new().mask(Mask::window(reach, reach)));
        let far = hidden([2, 7, 7], |[_, query, key]| query.abs_diff(key) > reach, device);
        expected = theirs.layers[layer].forward(expected, None, Some(far));
    }
    assert_agree(target, got, expected);

    let unpadded = |batch: Tensor<3>| batch.flatten::<2>(0, 1).narrow(0, 0, 11);
    let expected = theirs.forward(burns_transformer::TransformerEncoderInput::new(x.clone()).mask_pad(padding(device)));
    let got =
        ours.forward_packed(unpadded(x), &Packing::lengths(vector([7, 4], DType::I32, device)), &Attention::new());
    assert_models_agree(target, &Array::of(got), &Array::of(unpadded(expected)));
}

fn configs_and_records_go_both_ways(target: &Target) {
    let (config, theirs) =
        (TransformerDecoderConfig::new(8, 12, 2, 2), burns_transformer::TransformerDecoderConfig::new(8, 12, 2, 2));
    assert_eq!(config.to_string(), theirs.to_string());
    let first = theirs.init(&target.device);
    let back = copy_into(theirs.init(&target.device), &copy_into(config.init(&target.device), &first));
    assert_equal(&weights_of(&back), &weights_of(&first));
    assert_eq!(
        CrossAttentionConfig::new(8, 6, 2, 1, 4).to_string(),
        burns::CrossAttentionConfig::new(8, 6, 2, 1, 4).to_string()
    );
}

fn mistakes_are_named(target: &Target) {
    let device = &target.plain_device();
    let [shallow, deep] = [1, 2].map(|layers| TransformerEncoderConfig::new(WIDTH, WIDTH, 2, layers).init(device));
    let mut cache = shallow.new_autoregressive_cache();
    let mut decode = |encoder: &TransformerEncoder, x: Tensor<3>| {
        encoder.forward_autoregressive_inference(TransformerEncoderInput::new(x), &mut cache)
    };
    decode(&shallow, text(3, device));
    let (cross, mut context) = (CrossAttentionConfig::new(WIDTH, 6, 2, 1, 4).init(device), CrossAttentionCache::new());
    let mut attend = |shape| cross.forward_cache(text(3, device), input(shape, 1, device), None, &mut context);
    let messages = [
        (panic_message(|| decode(&shallow, text(3, device))), "holds 2 x 3 tokens, and the input has 2 x 3"),
        (panic_message(|| decode(&shallow, text(4, device).narrow(0, 0, 1))), "the input has 1 x 4"),
        (panic_message(|| decode(&deep, text(4, device))), "for 1 layers, and the module has 2"),
        (panic_message(|| attend([2, 5, 7])), "`d_context` is 6"),
        (panic_message(|| [attend([2, 5, 6]), attend([2, 4, 6])]), "a context of 2 x 5 tokens, and this one has 2 x 4"),
        (panic_message(|| CrossAttentionConfig::new(8, 8, 4, 3, 2).init(device)), "`n_heads_kv` is 3"),
    ];
    for (message, expected) in messages {
        assert!(message.contains(expected), "{message}");
    }
    // This is refused after the new key has been made.
    let short = TransformerEncoderInput::new(text(4, device)).mask_pad(hidden([2, 3], |_| false, device));
    assert!(panic_message(|| shallow.forward_autoregressive_inference(short, &mut cache)).contains("[2, 1, 1, 3]"));
    let mut fresh = shallow.new_autoregressive_cache();
    shallow.forward_autoregressive_inference(TransformerEncoderInput::new(text(3, device)), &mut fresh);
    let [got, expected] = [cache, fresh].map(|mut cache| {
        Array::of(shallow.forward_autoregressive_inference(TransformerEncoderInput::new(text(4, device)), &mut cache))
    });
    assert_equal(&got, &expected);

    let half = TransformerEncoderInput::new(text(3, device).cast(DType::BF16));
    let message = panic_message(|| shallow.with_precision(Precision::Bf16).forward(half));
    assert!(message.contains("the input is BF16 and the weights are F32"), "{message}");
}
