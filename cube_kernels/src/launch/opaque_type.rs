//! Kernel types that exist only while a kernel is being built.

/// Makes a hand-written `$expand` the compile-time side of the kernel type `$name`.
macro_rules! opaque_cube_type {
    ($name:ident, $expand:ident) => {
        impl CubeType for $name {
            type ExpandType = $expand;
        }
        impl IntoExpand for $expand {
            type Expand = Self;
            fn into_expand(self, _: &Scope) -> Self {
                self
            }
        }
        impl ExpandTypeClone for $expand {
            fn clone_unchecked(&self) -> Self {
                self.clone()
            }
        }
        impl IntoMut for $expand {
            fn into_mut(self, _: &Scope) -> Self {
                self
            }
        }
        impl CubeDebug for $expand {}
        impl AsRefExpand for $expand {
            fn __expand_ref_method(&self, _: &Scope) -> &Self {
                self
            }
        }
        impl AsMutExpand for $expand {
            fn __expand_ref_mut_method(&mut self, _: &Scope) -> &mut Self {
                self
            }
        }
    };
}
pub(crate) use opaque_cube_type;
