//! The macro by which each setting is declared once, for its key in the file, its variable and its default.

use super::AnySetting;

/// Describes one setting, as opposed to a table.
#[derive(Clone, Copy)]
pub struct Key {
    /// The setting has this key in the file, within its table.
    pub name: &'static str,
    /// This is the name of its variable, in lower case and without `BMAHS_`.
    pub variable: &'static str,
    pub is_secret: bool,
    /// This is true if a running gateway follows the setting as the file changes.
    pub reloads: bool,
}

/// Lends one setting of a struct to the code that reads the file or the variables.
pub struct Field<'a> {
    pub key: Key,
    pub value: &'a mut dyn AnySetting,
}

/// Declares a struct of settings, with its `Default` and a method `fields`, which lends each setting as a [`Field`].
///
/// A setting's variable is the prefix and its name, unless `as` gives another. The fields under `others` are no
/// settings, and start as their types' defaults.
#[macro_export]
macro_rules! settings {
    (
        $(#[doc = $struct_doc:literal])*
        pub struct $Struct:ident {
            variable_prefix: $prefix:literal;
            reloads: $reloads:literal;
            settings {
                $($(#[doc = $doc:literal])* $name:ident $(as $variable:literal)?: $type:ty = $default:expr,)*
            }
            $(others {
                $($(#[doc = $other_doc:literal])* $other:ident: $other_type:ty,)*
            })?
        }
    ) => {
        $(#[doc = $struct_doc])*
        #[derive(Clone, Debug)]
        pub struct $Struct {
            $($(#[doc = $doc])* pub $name: $type,)*
            $($($(#[doc = $other_doc])* pub $other: $other_type,)*)?
        }

        impl Default for $Struct {
            fn default() -> Self {
                Self {
                    $($name: $default,)*
                    $($($other: Default::default(),)*)?
                }
            }
        }

        impl $Struct {
            /// Lends each setting, in the order of their declaration.
            pub fn fields(&mut self) -> Vec<$crate::config::Field<'_>> {
                vec![$($crate::config::Field {
                    key: $crate::config::Key {
                        name: stringify!($name),
                        variable: $crate::settings!(@variable $prefix $name $($variable)?),
                        is_secret: <$type as $crate::config::Setting>::IS_SECRET,
                        reloads: $reloads,
                    },
                    value: &mut self.$name,
                },)*]
            }
        }
    };
    (@variable $prefix:literal $name:ident $variable:literal) => { $variable };
    (@variable $prefix:literal $name:ident) => { concat!($prefix, stringify!($name)) };
}
