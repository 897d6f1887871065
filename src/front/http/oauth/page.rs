//! The page on which the operator approves a client.

use axum::{
    http::{StatusCode, header},
    response::{Html, IntoResponse, Response},
};
use html_escape::encode_safe;
use url::{Position, Url};

const STYLE: &str = "
:root { color-scheme: light dark; font: 1rem/1.5 system-ui, sans-serif }
main { max-width: 30rem; margin: 10vh auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem; line-height: 1.3 }
input, button { font: inherit; padding: .5rem 1rem; box-sizing: border-box }
input { display: block; width: 100%; margin: .25rem 0 1rem }
[role=alert] { color: light-dark(#b3261e, #f2b8b5) }";

/// Returns the page that asks for approval. The client chose its own name, so it also says where the grant will go.
pub(super) fn consent(status: StatusCode, client: &str, redirect: &Url, notice: &str) -> Response {
    let client = encode_safe(client);
    let origin = encode_safe(&redirect[..Position::AfterPort]);
    let notice = encode_safe(notice);
    let body = format!(
        r#"<h1>Let “<bdi>{client}</bdi>” operate your devices?</h1>
<p>Access will go to <strong>{origin}</strong>. Anyone can use any name, so approve only if you know that address and
have just asked to connect it.</p>
<p>It gets the rights of the token that you give, but never sees the token. Revoking the token ends its access.</p>
<form method="post">
<label>An agent's token, as <code>bmahs-mcp token add NAME</code> makes one
<input type="password" name="token" autocomplete="off" required autofocus></label>
<p role="alert">{notice}</p>
<button>Approve</button> <button name="deny" value="yes" formnovalidate>Deny</button>
</form>"#
    );
    page(status, &body)
}

pub(super) fn problem(status: StatusCode, message: &str) -> Response {
    page(status, &format!("<h1>Nothing was approved</h1>\n<p>{}</p>", encode_safe(message)))
}

fn page(status: StatusCode, body: &str) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"),
        // With `no-referrer` a browser would post the form with `Origin: null`.
        (header::REFERRER_POLICY, "same-origin"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let html = format!(
        r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Approve a client · bmahs-mcp</title><style>{STYLE}</style>
<main>{body}</main></html>"#
    );
    (status, headers, Html(html)).into_response()
}
