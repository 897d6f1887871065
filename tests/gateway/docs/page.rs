//! What the tests need of a Markdown file.

use std::{fmt, fs, path::PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd, TextMergeStream};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[derive(Default)]
pub struct Page {
    pub path: PathBuf,
    pub links: Vec<String>,
    /// Of its headings, as GitHub makes them.
    pub anchors: Vec<String>,
    /// Code within a line.
    pub spans: Vec<String>,
    /// The language and the text of each fenced block.
    blocks: Vec<(String, String)>,
}

impl Page {
    pub fn all() -> Vec<Self> {
        let find = |pattern| glob::glob(&format!("{}/{pattern}", glob::Pattern::escape(ROOT))).unwrap();
        let paths = ["*.md", "docs/**/*.md", "plugin/**/*.md"].into_iter().flat_map(find);
        let pages: Vec<_> = paths.map(|path| Self::read(path.unwrap())).collect();
        assert!(pages.len() > 20);
        pages
    }

    pub fn read(path: PathBuf) -> Self {
        let source = fs::read_to_string(&path).unwrap();
        let (mut page, mut text, mut language) = (Self { path, ..Self::default() }, String::new(), String::new());
        let options = Options::ENABLE_TABLES | Options::ENABLE_YAML_STYLE_METADATA_BLOCKS;
        for event in TextMergeStream::new(Parser::new_ext(&source, options)) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.to_string());
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(name))) => {
                    text.clear();
                    language = name.to_string();
                }
                Event::End(TagEnd::CodeBlock) => page.blocks.push((std::mem::take(&mut language), text.clone())),
                Event::Text(more) => text += &more,
                Event::Code(code) => {
                    text += &code;
                    page.spans.push(code.to_string());
                }
                _ => {}
            }
        }
        page
    }

    pub fn blocks(&self, language: &'static str) -> impl Iterator<Item = &str> {
        self.blocks.iter().filter(move |block| block.0 == language).map(|block| &*block.1)
    }

    pub fn is_reference(&self) -> bool {
        self.path.ends_with("docs/reference.md")
    }
}

impl fmt::Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.strip_prefix(ROOT).unwrap().display().fmt(f)
    }
}

fn anchor(heading: &str) -> String {
    heading.to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
}
