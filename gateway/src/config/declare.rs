//! The macro by which each setting is declared once, for its key in the file, its variable and its default.

/// A setting, as opposed to a table.
#[derive(Clone, Copy)]
pub struct Key {
    /// Its key in the file, within its table.
    pub name: &'static str,
    /// Its variable, in lower case and without `BMAHS_`.
    pub variable: &'static str,
    pub is_secret: bool,
    /// Whether a running gateway follows it as the file changes.
    pub reloads: bool,
}

/// Declares one table of the file, and the parts into which its settings are split.
///
/// The first struct is the table as it is written. It gets every part's settings, beside the nested tables that it
/// lists. Each part is a struct of its own, with its settings and the fields under `others`, which start as their
/// defaults. A setting's variable is the prefix and its name, unless `as` gives another.
macro_rules! settings {
    (
        variable_prefix: $prefix:literal;

        $(#[doc = $table_doc:literal])*
        $table_vis:vis struct $Table:ident {
            $($(#[cfg($nested_cfg:meta)])? $(#[serde($($nested_serde:tt)*)])? $nested:ident: $nested_type:ty,)*
        }

        $(
            $(#[doc = $part_doc:literal])*
            pub struct $Part:ident {
                reloads: $reloads:literal;
                settings {
                    $($(#[doc = $doc:literal])* $name:ident $(as $variable:literal)?: $type:ty = $default:expr,)*
                }
                others {
                    $($(#[doc = $other_doc:literal])* $(#[cfg($other_cfg:meta)])? pub $other:ident: $other_type:ty,)*
                }
            }
        )*
    ) => {
        $(#[doc = $table_doc])*
        #[derive(serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        $table_vis struct $Table {
            $($(#[serde(deserialize_with = "crate::config::setting::from_toml")] $name: $type,)*)*
            $($(#[cfg($nested_cfg)])? $(#[serde($($nested_serde)*)])? $nested: $nested_type,)*
        }

        impl Default for $Table {
            fn default() -> Self {
                Self {
                    $($($name: $default,)*)*
                    $($(#[cfg($nested_cfg)])? $nested: Default::default(),)*
                }
            }
        }

        impl $Table {
            /// Moves each setting into its part. The caller takes the nested tables out first.
            fn into_parts(self) -> ($($Part,)*) {
                ($($Part {
                    $($name: self.$name,)*
                    $($(#[cfg($other_cfg)])? $other: Default::default(),)*
                },)*)
            }
        }

        $(
            $(#[doc = $part_doc])*
            #[derive(Clone, Debug)]
            pub struct $Part {
                $($(#[doc = $doc])* pub $name: $type,)*
                $($(#[doc = $other_doc])* $(#[cfg($other_cfg)])? pub $other: $other_type,)*
            }

            impl Default for $Part {
                fn default() -> Self {
                    Self {
                        $($name: $default,)*
                        $($(#[cfg($other_cfg)])? $other: Default::default(),)*
                    }
                }
            }

            impl $Part {
                pub(in $crate::config) const KEYS: &[$crate::config::Key] = &[$($crate::config::Key {
                    name: stringify!($name),
                    variable: settings!(@variable $prefix $name $($variable)?),
                    is_secret: <$type as $crate::config::Setting>::IS_SECRET,
                    reloads: $reloads,
                },)*];

                /// Applies each variable that is sound, and adds to `faults` what is wrong with the others.
                pub(in $crate::config) fn apply_variables(&mut self, faults: &mut Vec<$crate::config::ConfigError>) {
                    $(match $crate::config::variable(settings!(@variable $prefix $name $($variable)?)) {
                        Ok(Some(value)) => self.$name = value,
                        Ok(None) => {}
                        Err(fault) => faults.push(fault),
                    })*
                }

                /// Makes every relative path start from `folder`.
                pub(in $crate::config) fn anchor_paths(&mut self, folder: &std::path::Path) {
                    $($crate::config::Setting::anchor(&mut self.$name, folder);)*
                }
            }
        )*
    };
    (@variable $prefix:literal $name:ident $variable:literal) => { $variable };
    (@variable $prefix:literal $name:ident) => { concat!($prefix, stringify!($name)) };
}

pub(super) use settings;
