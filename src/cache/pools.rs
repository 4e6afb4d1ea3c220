//! The pages of keys and values on the device, and writing into them in place.

use super::{CacheError, KvCacheConfig, pages::Moves};
use crate::{AttentionError, axes::as_batch, check::check_devices, fp8::quantize, placement::Fp8Rows, plan::hardware};
use burn::tensor::{DType, Device, Int, StreamId, Tensor, s};
use std::{
    collections::BTreeSet,
    sync::{Mutex, MutexGuard, PoisonError},
};

#[derive(Debug)]
pub(super) struct Pools {
    pub device: Device,
    pub dtype: DType,
    pub page_size: usize,
    pub values_in_keys: Option<usize>,
    #[cfg_attr(not(feature = "cubecl"), expect(dead_code))]
    pub is_fp8: bool,
    /// The channels of a key, and of a value unless it lies in that.
    sizes: Vec<usize>,
    /// The keys of each layer, any values and any scales, `[pages, heads, page size, elements of a row]`.
    layers: Vec<Mutex<Vec<Tensor<4>>>>,
    is_cubecl: bool,
    /// The stream of the thread that last used the cache.
    stream: Mutex<StreamId>,
}

impl Pools {
    pub fn new(config: &KvCacheConfig, device: &Device) -> Result<Self, CacheError> {
        let (hardware, (widths, stored)) = (hardware(device)?, config.stored_rows());
        let pool = |&size: &usize| {
            // Burn would pad the rows of any shape but a flat one, by a third at head sizes 96 and 576.
            let shape = [config.pages, config.key_heads, config.page_size, size];
            Tensor::<1>::zeros([shape.iter().product::<usize>()], (device, stored)).reshape(shape)
        };
        Ok(Self {
            device: device.clone(),
            dtype: config.dtype,
            page_size: config.page_size,
            values_in_keys: config.values_in_keys,
            layers: (0..config.layers).map(|_| Mutex::new(widths.iter().map(pool).collect())).collect(),
            is_fp8: config.fp8 == Some(true),
            sizes: config.pool_sizes().collect(),
            is_cubecl: hardware.is_some(),
            stream: Mutex::new(StreamId::current()),
        })
    }

    /// Whether clones of a tensor see what is written into it.
    pub fn shares_memory(&self) -> bool {
        self.is_cubecl
    }

    pub fn is_capturing(&self) -> bool {
        #[cfg(feature = "cubecl")]
        return crate::plan::client(&self.device).is_some_and(|client| client.is_capturing());
        #[cfg(not(feature = "cubecl"))]
        false
    }

    /// Each thread queues on a stream of its own, and CubeCL does not order writes in place across streams.
    /// So the last thread's work must end before this one's begins.
    pub fn take_over(&self) {
        let (mut last, current) = (self.stream.lock().unwrap_or_else(PoisonError::into_inner), StreamId::current());
        if self.is_cubecl && *last != current {
            // An error here is the device's, and reading any result reports it.
            let _ = last.executes(|| self.device.sync());
            *last = current;
        }
    }

    pub fn layer(&self, layer: usize) -> Result<MutexGuard<'_, Vec<Tensor<4>>>, CacheError> {
        let pools = self.layers.get(layer).ok_or(CacheError::NoSuchLayer { layer, layers: self.layers.len() })?;
        Ok(pools.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// k and v of a layer that exists, as they are now.
    pub fn read(&self, layer: usize) -> ([Tensor<4>; 2], Option<Fp8Rows>) {
        let (pools, sides) = (self.layer(layer).expect("the layer exists"), [0, self.sizes.len() - 1]);
        let (dtype, sizes) = (self.dtype, sides.map(|side| self.sizes[side]));
        let fp8 = pools.get(self.sizes.len()).map(|scales| Fp8Rows { scales: scales.clone(), dtype, sizes });
        (sides.map(|side| pools[side].clone()), fp8)
    }

    /// Whether new keys and any values, of these types and shapes, fit the `pools` of a layer.
    pub fn check_forms(
        &self,
        pools: &[Tensor<4>],
        forms: impl IntoIterator<Item = (DType, [usize; 3])>,
        places: &Tensor<1, Int>,
    ) -> Result<(), CacheError> {
        let sizes = self.sizes.iter().copied().chain(self.values_in_keys);
        for ((tensor, found), size) in ["k", "v"].into_iter().zip(forms).zip(sizes) {
            let forms = [found, (self.dtype, [places.dims()[0], pools[0].dims()[1], size])];
            if forms[0] != forms[1] {
                let [found, expected] = forms.map(|(dtype, shape)| format!("{dtype:?} {shape:?}"));
                return Err(CacheError::TensorMismatch { tensor, found, expected });
            }
        }
        Ok(())
    }

    /// A token's place counts the rows of all pages. One with a negative place is skipped.
    pub fn write(
        &self,
        layer: usize,
        k: Tensor<3>,
        v: Option<Tensor<3>>,
        places: Tensor<1, Int>,
    ) -> Result<(), CacheError> {
        let mut pools = self.layer(layer)?;
        if v.is_none() && self.values_in_keys.is_none() {
            let expected = "a size, or `write` the values too";
            return Err(CacheError::InvalidSetting { setting: "values_in_keys", value: "not set".into(), expected });
        }
        let mut new: Vec<_> = [k].into_iter().chain(v).collect();
        self.check_forms(&pools, new.iter().map(|new| (new.dtype(), new.dims())), &places)?;
        for (tensor, new) in ["k", "v"].into_iter().zip(&new) {
            if new.is_tracked() {
                return Err(AttentionError::GradientThroughCache { tensor }.into());
            }
            check_devices(&self.device, [(tensor, new.device())].into_iter())?;
        }
        if places.dims() != [0] {
            if let (Some(size), [k, v]) = (self.values_in_keys, &new[..]) {
                // Only the device can tell if they differ, and NaN is how it says so.
                let differs = k.clone().narrow(2, 0, size).not_equal(v.clone()).any_dim(2);
                new = vec![k.clone().mask_fill(differs.expand(k.dims()), f32::NAN)];
            }
            self.store(&mut pools, new.into_iter().map(Tensor::without_autodiff).collect(), places);
        }
        Ok(())
    }

    /// In all layers.
    pub fn copy_rows(&self, moves: &Moves) {
        if moves.is_empty() {
            return;
        }
        self.take_over();
        let size = self.page_size;
        let pages: Vec<usize> =
            moves.iter().map(|[from, _]| from / size).collect::<BTreeSet<_>>().into_iter().collect();
        let gathered = |[from, _]: &[usize; 2]| pages.partition_point(|&page| page < from / size) * size + from % size;
        let lists = [moves.iter().map(gathered).collect(), moves.iter().map(|[_, to]| *to).collect(), pages];
        let [rows, places, pages] = lists.map(|values: Vec<usize>| {
            let values: Vec<i32> = values.into_iter().map(|value| value as i32).collect();
            Tensor::<1, Int>::from_data(values.as_slice(), (&self.device, DType::I32))
        });
        for layer in &self.layers {
            let mut pools = layer.lock().unwrap_or_else(PoisonError::into_inner);
            // A slice could be a view, and a backend that copies on write would then copy the pool.
            let copies = pools.iter().map(|pool| {
                let [_, heads, _, channels] = pool.dims();
                let whole_pages = pool.clone().select(0, pages.clone()).swap_dims(0, 1);
                whole_pages.reshape([1, heads, pages.dims()[0] * size, channels]).select(2, rows.clone())
            });
            let copies: Vec<_> = copies.collect();
            // A launch copies into two pools at most.
            for (pools, copies) in pools.chunks_mut(2).zip(copies.chunks(2)) {
                self.store(pools, copies.into(), places.clone());
            }
        }
    }

    /// `new` holds a pack, or a batch of one, for each pool. If it has none for the scales, it is to be quantised.
    fn store<const D: usize>(&self, pools: &mut [Tensor<4>], new: Vec<Tensor<D>>, places: Tensor<1, Int>) {
        #[cfg(feature = "cubecl")]
        if self.is_cubecl {
            let written = crate::op::append(pools.into(), new, places.into_dispatch());
            pools.clone_from_slice(&written);
            return;
        }
        let (size, mut new) = (pools[0].dims()[2] as i32, new.into_iter().map(as_batch).collect::<Vec<_>>());
        if new.len() < pools.len() {
            let scales: Vec<_>;
            (new, scales) = new.into_iter().map(|rows| quantize(rows).into()).unzip();
            new.push(Tensor::cat([0, scales.len() - 1].map(|side| scales[side].clone()).into(), 3));
        }
        let places: Vec<(usize, i32)> =
            places.into_data().iter().enumerate().filter(|&(_, place)| place >= 0).collect();
        for run in places.chunk_by(|a, b| (b.0, b.1) == (a.0 + 1, a.1 + 1) && b.1 % size != 0) {
            let (token, page, row) = (run[0].0, run[0].1 / size, (run[0].1 % size) as usize);
            for (pool, new) in pools.iter_mut().zip(&new) {
                pool.inplace(|pool| {
                    pool.slice_assign(s![page, .., row..row + run.len()], new.clone().narrow(2, token, run.len()))
                });
            }
        }
    }
}
