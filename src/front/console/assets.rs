//! The page and its files, which are part of the program.

use axum::{
    extract::Path,
    http::{HeaderName, StatusCode, header},
    response::{Html, IntoResponse, Response},
};

/// Only our own files run, and trusted types leave no way to turn a device's text into markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("assets/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "activity.js",
    "agents.js",
    "api.js",
    "approvals.js",
    "axis.js",
    "card.js",
    "detail.js",
    "devices.js",
    "dom.js",
    "favicon.svg",
    "feed.js",
    "format.js",
    "forms.js",
    "groups.js",
    "history.js",
    "holder.js",
    "icons.js",
    "identify.js",
    "main.js",
    "nearby.js",
    "pause.js",
    "plot.js",
    "radios.js",
    "rules.js",
    "screen.js",
    "sentences.js",
    "settings.js",
    "slider.js",
    "state.js",
    "style.css",
    "timeline.js",
    "unlisted.js",
];

pub(super) async fn page() -> Html<&'static str> {
    Html(include_str!("assets/index.html"))
}

pub(super) async fn file(Path(name): Path<String>) -> Result<impl IntoResponse, StatusCode> {
    let (_, text) = FILES.iter().find(|(file_name, _)| *file_name == name).ok_or(StatusCode::NOT_FOUND)?;
    let content_type = match name.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Ok(([(header::CONTENT_TYPE, content_type)], *text))
}

pub(super) async fn add_security_headers(response: Response) -> impl IntoResponse {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // With `no-referrer` some browsers post with `Origin: null`.
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    ];
    (headers, response)
}
