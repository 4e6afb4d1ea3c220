//! Random calls: a plan fits its card, or the call is refused with the reason.

use burn::tensor::{DType, Device, Int, Tensor};
use burn_flash_attention::{Attention, AttentionError, CachedKeys, Engine, Mask, Packing, Precision, Score};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

const SEEDS: u64 = 2000;

#[derive(Debug)]
struct Call {
    /// Of q, k and v.
    shapes: [[usize; 4]; 3],
    /// The two axes that each of them has swapped in memory.
    swapped: [[usize; 2]; 3],
    dtype: DType,
    precision: Precision,
    engine: Option<Engine>,
    limit: Option<usize>,
    /// Documents, a softcap, a bias, dropout and determinism.
    options: [bool; 5],
}

impl Call {
    fn draw(rng: &mut StdRng) -> Self {
        let [size, value_size] = [(); 2].map(|()| match rng.random_range(0..10) {
            0 => rng.random_range(257..=700),
            1..4 => *[64, 80, 96, 128, 192, 256].choose(rng).unwrap(),
            _ => rng.random_range(1..=256),
        });
        let [batch, key_heads, group] = [(); 3].map(|()| rng.random_range(1..=3));
        let keys = rng.random_range(1..300);
        let q = [batch, key_heads * group, rng.random_range(0..=keys), size];
        Self {
            shapes: [q, [batch, key_heads, keys, size], [batch, key_heads, keys, value_size]],
            swapped: [(); 3].map(|()| [(); 2].map(|()| rng.random_range(0..4))),
            dtype: *[DType::F16, DType::BF16, DType::F32, DType::F32, DType::F64].choose(rng).unwrap(),
            precision: *[Precision::Tf32, Precision::Exact, Precision::Bf16, Precision::F16].choose(rng).unwrap(),
            engine: *[None, None, Some(Engine::Hopper), Some(Engine::Ampere), Some(Engine::Portable)]
                .choose(rng)
                .unwrap(),
            limit: rng.random_bool(0.25).then(|| rng.random_range(16 << 10..256 << 10)),
            options: [(); 5].map(|()| rng.random_bool(0.3)),
        }
    }

    fn tensors(&self, device: &Device) -> [Tensor<4>; 3] {
        std::array::from_fn(|input| {
            let (mut stored, [a, b]) = (self.shapes[input], self.swapped[input]);
            stored.swap(a, b);
            Tensor::empty(stored, (device, self.dtype)).require_grad().swap_dims(a, b)
        })
    }

    fn attention(&self, device: &Device) -> Attention {
        let ([has_documents, has_softcap, has_bias, has_dropout, is_deterministic], keys) =
            (self.options, self.shapes[1][2]);
        let mut attention = Attention::new().precision(self.precision).deterministic(is_deterministic);
        if has_documents {
            attention = attention.mask(Mask::documents(Tensor::<2, Int>::empty([1, keys], device)));
        }
        if has_softcap {
            attention = attention.score(Score::softcap(30.0));
        }
        if has_bias {
            attention = attention.bias(Tensor::empty([1, 1, 1, keys], device));
        }
        let attention = self.engine.into_iter().fold(attention, Attention::engine);
        self.limit.into_iter().fold(attention, Attention::shared_memory_limit).dropout(if has_dropout {
            0.1
        } else {
            0.0
        })
    }

    /// Whether Hopper's tiles might be mostly padding.
    fn is_small(&self) -> bool {
        self.shapes[0][2] <= 64 || self.shapes[1][2] <= 128
    }

    /// What keeps `engine` from this call, apart from shared memory, in the words of the error.
    fn obstacle(&self, engine: Engine, capability: u32) -> Option<&'static str> {
        let is_f32_at = |precision| self.dtype == DType::F32 && self.precision == precision;
        match engine {
            Engine::Portable => None,
            Engine::Hopper if capability != 90 => Some("compute capability 9.0"),
            _ if self.dtype == DType::F64 || is_f32_at(Precision::Exact) => Some("no exact"),
            _ if self.shapes.iter().any(|shape| shape[3] > 576) => Some("head sizes up to 576"),
            Engine::Hopper if is_f32_at(Precision::Tf32) => Some("`precision`"),
            _ => None,
        }
    }
}

/// For a card whose cubes have `shared_memory` bytes.
pub fn check(capability: u32, shared_memory: usize) {
    let device = Device::default().autodiff();
    for seed in 0..SEEDS {
        let call = Call::draw(&mut StdRng::seed_from_u64(seed));
        let [q, k, v] = call.tensors(&device);
        let offered = call.limit.unwrap_or(usize::MAX).min(shared_memory);
        let is_sound = match call.attention(&device).plan(&q, &k, &v) {
            Ok(plan) => {
                let engine = plan.engine().unwrap();
                let fastest = [Engine::Hopper, Engine::Ampere, Engine::Portable]
                    .into_iter()
                    .find(|&engine| call.obstacle(engine, capability).is_none());
                // Only a limit below the card's own may cost a call its tensor cores.
                let is_small = call.is_small() || plan.to_string().contains("decoding warps");
                let may_be_slower = offered < shared_memory || (engine == Engine::Ampere && is_small);
                let is_wanted = call.engine.or(fastest) == Some(engine) || call.engine.is_none() && may_be_slower;
                plan.shared_memory() <= offered && call.obstacle(engine, capability).is_none() && is_wanted
            }
            Err(error @ AttentionError::EngineUnfit { engine, .. }) => {
                let lacks_room = (offered < shared_memory).then(|| format!("is offered {offered}"));
                let reason = call.obstacle(engine, capability).map(String::from).or(lacks_room);
                call.engine == Some(engine) && reason.is_some_and(|reason| error.to_string().contains(&reason))
            }
            Err(_) => false,
        };
        assert!(is_sound, "seed {seed}: {call:?} gives {:?}", call.attention(&device).plan(&q, &k, &v));
    }
    check_sequences(capability, shared_memory);
    device.sync().unwrap();
}

/// The plans of packs and caches say what their launches do.
fn check_sequences(capability: u32, shared_memory: usize) {
    let (device, attention) = (Device::default(), Attention::new());
    let batch = |entries, keys| Tensor::<4>::empty([entries, 8, keys, 128], (&device, DType::BF16));
    let pack = |tokens| Tensor::<3>::empty([tokens, 8, 128], (&device, DType::BF16));
    let fastest = if capability == 90 { Engine::Hopper } else { Engine::Ampere };
    let (x, packing) = (pack(8192).autodiff().require_grad(), Packing::offsets(Tensor::empty([3], &device)));
    assert_eq!(attention.plan_packed(&x, &x, &x, &packing).unwrap().engine(), Some(fastest));

    let printed = |tokens, keys: CachedKeys| attention.plan_cached(&pack(tokens), &keys).unwrap().to_string();
    let lengths = |sequences| Tensor::empty([sequences], &device);
    let paged = |sequences| {
        CachedKeys::paged(batch(4, 16), batch(4, 16), Tensor::empty([sequences, 256], &device), lengths(sequences))
    };
    let assert_decodes = |plan: String, keys: usize| {
        let start =
            format!("Ampere engine in bf16, heads 128 and 128 wide, tiles of 16 x {keys} that hold the query heads");
        assert!(plan.starts_with(&start) && plan.contains("decoding warps"), "{plan}");
    };
    assert_decodes(printed(1, paged(1)), if shared_memory > 99 << 10 { 64 } else { 32 });
    assert_decodes(printed(70, paged(70)), 32);
    let prefill = printed(500, paged(1));
    assert!(prefill.starts_with(&format!("{fastest} engine")) && !prefill.contains("decoding"), "{prefill}");

    let without_keys = attention.plan(&batch(1, 64), &batch(1, 0), &batch(1, 0)).unwrap();
    assert_eq!(without_keys.to_string(), "Portable engine, since Ampere does not fit: there are no keys");
}
