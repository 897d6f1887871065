//! The manual against the program: its commands, settings, tools and links.

mod commands;
mod page;

use bmahs_mcp::config::FullConfig;
use page::Page;

use crate::support::*;

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in Page::all() {
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.path.clone() } else { page.path.with_file_name("").join(file) };
            if !target.exists() || !(anchor.is_empty() || Page::read(target).anchors.iter().any(|it| it == anchor)) {
                broken.push(format!("{page}: {link}"));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn every_config_file_shown_is_accepted() {
    let mut tried = 0;
    for page in Page::all() {
        for text in page.blocks("toml").filter(|text| !text.contains("mcp_servers") && !text.contains("[dependencies]"))
        {
            let ran = Product::new(&[]).config(text).run(&["--demo", "discover"]);
            assert_eq!(ran.code, 0, "{page}: {}", ran.stderr);
            tried += 1;
        }
    }
    assert!(tried > 0);
}

#[test]
fn every_setting_and_command_is_in_the_reference() {
    let spans: Vec<_> = Page::all().into_iter().filter(Page::is_reference).flat_map(|page| page.spans).collect();
    let is_named = |name: &str| spans.iter().any(|span| span.split(' ').next() == Some(name));
    let program = bmahs_mcp::front::cli::command();
    let settings = FullConfig::keys().map(|key| key.name);
    let settings = settings.filter(|name| !is_named(&format!("BMAHS_{}", name.to_uppercase())));
    let names = settings.chain(program.get_subcommands().map(|command| command.get_name()));
    assert_eq!(names.filter(|name| !is_named(name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_tool_that_is_named_exists() {
    let tools = Product::new(&[]).demo().tools();
    let is_tool = |span: &&String| span.strip_prefix("bmahs_").is_some_and(|rest| rest.chars().all(char::is_lowercase));
    for page in Page::all() {
        for name in page.spans.iter().filter(is_tool) {
            assert!(tools.iter().any(|tool| tool["name"] == **name), "{page}: {name}");
        }
    }
}
