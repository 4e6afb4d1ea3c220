//! cuBLASLt, NVIDIA's library of matrix products.
//!
//! Its matrices are column-major, so it is asked for the transposed product, with the operands swapped.

use super::library::{candidates, symbol};
use crate::launch::gemm::{Gemm, Matrix};
use cubecl::ir::{ElemType, FloatKind};
use libloading::Library;
use std::{
    ffi::{c_int, c_void},
    path::Path,
    ptr,
};

type Opaque = *mut c_void;
type Outcome = c_int;
type SetAttribute = unsafe extern "C" fn(Opaque, c_int, *const c_void, usize) -> Outcome;
type Destroy = unsafe extern "C" fn(Opaque) -> Outcome;
type Search = unsafe extern "C" fn(
    Opaque,
    Opaque,
    Opaque,
    Opaque,
    Opaque,
    Opaque,
    Opaque,
    c_int,
    *mut Heuristic,
    *mut c_int,
) -> Outcome;
#[rustfmt::skip]
type Multiply = unsafe extern "C" fn(
    Opaque, Opaque, *const f32, u64, Opaque, u64, Opaque, *const f32, u64, Opaque, u64, Opaque, *const Heuristic, u64, usize, Opaque,
) -> Outcome;

// These numbers are those of cublasLt.h, which are the same in CUDA 12 and 13.
const REAL_F32: c_int = 0;
const REAL_F16: c_int = 2;
const REAL_BF16: c_int = 14;
const COMPUTE_F32: c_int = 68;
const COMPUTE_TF32: c_int = 77;
const TRANSPOSES: [c_int; 2] = [3, 4];
const EPILOGUE: c_int = 7;
const BIAS_POINTER: c_int = 8;
const EPILOGUE_BIAS: u32 = 4;
const WORKSPACE_BYTES: c_int = 1;
const REDUCTIONS: c_int = 3;
const ALIGNMENTS: [c_int; 4] = [5, 6, 7, 8];
/// Splits of a sum meet in f32 and in a fixed order.
const REDUCE_IN_F32: u32 = 2;

/// `cublasLtMatmulHeuristicResult_t`, which starts with its algorithm.
#[repr(C)]
#[derive(Default)]
struct Heuristic([u64; 12]);

/// The library, and its handle for one card. Neither is ever released.
pub(super) struct Blas {
    _library: Library,
    handle: Opaque,
    create_product: unsafe extern "C" fn(*mut Opaque, c_int, c_int) -> Outcome,
    create_layout: unsafe extern "C" fn(*mut Opaque, c_int, u64, u64, i64) -> Outcome,
    create_preference: unsafe extern "C" fn(*mut Opaque) -> Outcome,
    set_product: SetAttribute,
    set_preference: SetAttribute,
    /// Of a product, a layout and a preference.
    destroy: [Destroy; 3],
    search: Search,
    multiply: Multiply,
}

// SAFETY: cuBLASLt's handles may be used from any thread, and from several at once.
unsafe impl Send for Blas {}
// SAFETY: as above.
unsafe impl Sync for Blas {}

struct Descriptor(Opaque, Destroy);

impl Descriptor {
    fn new(destroy: Destroy, create: impl FnOnce(*mut Opaque) -> Outcome) -> Result<Self, String> {
        let mut created = ptr::null_mut();
        checked("describe a product", create(&mut created)).map(|()| Self(created, destroy))
    }

    /// # Safety
    /// `set` must be this kind's function, and `T` the attribute's type.
    unsafe fn set<T>(&self, set: SetAttribute, attribute: c_int, value: T) -> Result<(), String> {
        // SAFETY: the descriptor is live, and the library copies the value.
        checked("set an attribute", unsafe { set(self.0, attribute, ptr::from_ref(&value).cast(), size_of::<T>()) })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: this is the function for its kind, and a queued product needs no descriptor.
        unsafe { self.1(self.0) };
    }
}

fn checked(what: &str, outcome: Outcome) -> Result<(), String> {
    if outcome == 0 { Ok(()) } else { Err(format!("cuBLASLt could not {what}: status {outcome}")) }
}

/// The addresses of a product's tensors.
pub(super) struct Addresses {
    pub left: u64,
    pub right: u64,
    pub out: u64,
    pub workspace: u64,
    pub bias: Option<u64>,
}

impl Blas {
    /// The first library that works with the card whose context is current. The error says why none does.
    pub fn find() -> Result<Self, String> {
        let mut reason =
            "cuBLASLt was not found; install it beside NVRTC, or set CUDA_PATH to a toolkit that has it".to_owned();
        for path in candidates("cublasLt", "") {
            match Self::open(&path) {
                Ok(Some(blas)) => return Ok(blas),
                Ok(None) => (),
                Err(error) => reason = format!("{} does not work: {error}", path.display()),
            }
        }
        Err(reason)
    }

    fn open(path: &Path) -> Result<Option<Self>, String> {
        // SAFETY: loading the library runs its initialisers, which ask nothing of the caller.
        let Ok(library) = (unsafe { Library::new(path) }) else { return Ok(None) };
        let mut handle = ptr::null_mut();
        // SAFETY: the fields have the functions' types in cublasLt.h, and the library stays loaded beside them.
        unsafe {
            checked(
                "start",
                symbol::<unsafe extern "C" fn(*mut Opaque) -> Outcome>(&library, "cublasLtCreate")?(&mut handle),
            )?;
            let destroy = |kind| symbol(&library, &format!("cublasLt{kind}Destroy"));
            Ok(Some(Self {
                handle,
                create_product: symbol(&library, "cublasLtMatmulDescCreate")?,
                create_layout: symbol(&library, "cublasLtMatrixLayoutCreate")?,
                create_preference: symbol(&library, "cublasLtMatmulPreferenceCreate")?,
                set_product: symbol(&library, "cublasLtMatmulDescSetAttribute")?,
                set_preference: symbol(&library, "cublasLtMatmulPreferenceSetAttribute")?,
                destroy: [destroy("MatmulDesc")?, destroy("MatrixLayout")?, destroy("MatmulPreference")?],
                search: symbol(&library, "cublasLtMatmulAlgoGetHeuristic")?,
                multiply: symbol(&library, "cublasLtMatmul")?,
                _library: library,
            }))
        }
    }

    fn layout(&self, matrix: Matrix, real: c_int) -> Result<Descriptor, String> {
        let stored = if matrix.is_row_major { matrix.transposed() } else { matrix };
        // SAFETY: the function only writes the new descriptor.
        Descriptor::new(self.destroy[1], |layout| unsafe {
            (self.create_layout)(layout, real, stored.rows as u64, stored.columns as u64, matrix.pitch as i64)
        })
    }

    /// Queues a product on `stream`, with the algorithm that the library's heuristic picks.
    ///
    /// # Safety
    /// The addresses must hold what `gemm` describes, until the product has run.
    pub unsafe fn launch(&self, gemm: &Gemm, at: &Addresses, stream: Opaque) -> Result<(), String> {
        let (real, compute) = match gemm.dtype {
            ElemType::Float(FloatKind::BF16) => (REAL_BF16, COMPUTE_F32),
            ElemType::Float(FloatKind::F16) => (REAL_F16, COMPUTE_F32),
            _ => (REAL_F32, if gemm.is_exact { COMPUTE_F32 } else { COMPUTE_TF32 }),
        };
        let (rows, columns) = (gemm.left.rows, gemm.right.columns);
        let (first, second) = (self.layout(gemm.right, real)?, self.layout(gemm.left, real)?);
        let out = self.layout(Matrix { rows, columns, is_row_major: true, pitch: columns }, real)?;
        let (mut best, mut found) = (Heuristic::default(), 0);
        // SAFETY: each attribute has the type that cublasLt.h gives it, the descriptors outlive the calls, and the caller
        // vouches for the memory.
        unsafe {
            let product =
                Descriptor::new(self.destroy[0], |product| (self.create_product)(product, compute, REAL_F32))?;
            for (attribute, operand) in TRANSPOSES.into_iter().zip([gemm.right, gemm.left]) {
                product.set(self.set_product, attribute, i32::from(!operand.is_row_major))?;
            }
            if let Some(bias) = at.bias {
                product.set(self.set_product, EPILOGUE, EPILOGUE_BIAS)?;
                product.set(self.set_product, BIAS_POINTER, bias)?;
            }
            let preference = Descriptor::new(self.destroy[2], |preference| (self.create_preference)(preference))?;
            preference.set(self.set_preference, WORKSPACE_BYTES, gemm.workspace_bytes as u64)?;
            preference.set(self.set_preference, REDUCTIONS, REDUCE_IN_F32)?;
            // The bias has no attribute of its own.
            let written = at.out | at.bias.unwrap_or(0);
            for (attribute, address) in ALIGNMENTS.into_iter().zip([at.right, at.left, written, written]) {
                preference.set(self.set_preference, attribute, 1u32 << (address | 256).trailing_zeros())?;
            }
            let (handle, [product, first, second, out]) =
                (self.handle, [&product, &first, &second, &out].map(|own| own.0));
            checked(
                "find an algorithm",
                (self.search)(handle, product, first, second, out, out, preference.0, 1, &mut best, &mut found),
            )?;
            if found == 0 {
                return Err(format!("cuBLASLt has no algorithm for {gemm:?}"));
            }
            let (workspace, bytes) = (at.workspace, gemm.workspace_bytes);
            checked(
                "launch a product",
                (self.multiply)(
                    handle, product, &1.0, at.right, first, at.left, second, &0.0, at.out, out, at.out, out, &best,
                    workspace, bytes, stream,
                ),
            )
        }
    }
}
