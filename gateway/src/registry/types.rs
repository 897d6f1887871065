//! A filter chooses devices by their type.

/// These are the types of device that a caller asks for. The default is all of them.
#[derive(Clone, Default)]
pub struct TypeFilter {
    /// These are in lower case. An empty list admits every type.
    types: Vec<String>,
}

impl TypeFilter {
    /// Reads a comma list, in which `*` and `bmahs` mean all types.
    pub fn new(list: &str) -> Self {
        let mut types = Vec::new();
        for item in list.split(',') {
            let name = item.trim().to_lowercase();
            match name.as_str() {
                "" => {}
                "*" | "bmahs" => return Self::default(),
                _ => types.push(name),
            }
        }
        Self { types }
    }

    pub fn admits(&self, device_type: &str) -> bool {
        self.types.is_empty() || self.types.contains(&device_type.to_lowercase())
    }
}
