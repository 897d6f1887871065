//! OAuth, step by step. The interop suite runs the flow with the Python SDK.

use std::collections::HashMap;

use url::{Url, form_urlencoded};

use super::lock;
use crate::support::*;

const PUBLIC: &str = "https://home.example";
const BACK: &str = "https://app.example/back";
/// The example in RFC 7636, appendix B.
const VERIFIER: &str = "dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk";
const CHALLENGE: &str = "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM";

type Pairs<'a> = &'a [(&'a str, &'a str)];

struct App {
    web: Caller,
    id: String,
}

impl App {
    fn register(served: &Served, name: &str) -> Self {
        let web = served.anonymous().with("host", "home.example");
        let metadata = json!({ "client_name": name, "redirect_uris": [BACK, "http://127.0.0.1:1/back"] });
        let client = web.send("POST", "/oauth/register", "application/json", &metadata.to_string()).message().unwrap();
        Self { web, id: client["client_id"].as_str().unwrap().into() }
    }

    /// The address of the page, with some parameters changed.
    fn page(&self, changes: Pairs) -> String {
        let usual = [("response_type", "code"), ("client_id", &self.id), ("redirect_uri", BACK), ("state", "a&b")];
        let proof = [("code_challenge", CHALLENGE), ("code_challenge_method", "S256")];
        format!("/oauth/authorize?{}", encode(&[&usual[..], &proof, changes].concat()))
    }

    fn post(&self, path: &str, form: Pairs) -> Reply {
        self.web.send("POST", path, "application/x-www-form-urlencoded", &encode(form))
    }

    /// What comes back to the client when the operator submits `form`.
    fn decide(&self, form: Pairs) -> HashMap<String, String> {
        let back = Url::parse(self.post(&self.page(&[]), form).header("location")).unwrap();
        assert!(back.as_str().starts_with(BACK));
        back.query_pairs().into_owned().collect()
    }

    fn exchange(&self, code: &str, changes: Pairs) -> Value {
        let usual = [("grant_type", "authorization_code"), ("client_id", &self.id), ("redirect_uri", BACK)];
        let proof = [("code", code), ("code_verifier", VERIFIER)];
        self.post("/oauth/token", &[&usual[..], &proof, changes].concat()).message().unwrap()
    }

    fn sign_in(&self, token: &str) -> Value {
        self.exchange(&self.decide(&[("token", token)])["code"], &[])
    }

    fn refresh(&self, tokens: &Value) -> Value {
        let refresh = tokens["refresh_token"].as_str().unwrap();
        let form = [("grant_type", "refresh_token"), ("client_id", &self.id), ("refresh_token", refresh)];
        self.post("/oauth/token", &form).message().unwrap()
    }
}

/// A later pair replaces an earlier, and an empty one is left out.
fn encode(pairs: Pairs) -> String {
    let pairs: HashMap<_, _> = pairs.iter().copied().collect();
    form_urlencoded::Serializer::new(String::new())
        .extend_pairs(pairs.iter().filter(|pair| !pair.1.is_empty()))
        .finish()
}

fn holder(served: &Served, tokens: &Value) -> Caller {
    served.bearer(tokens["access_token"].as_str().unwrap_or_else(|| panic!("{tokens}")))
}

fn start(product: &Product) -> Served {
    product.http(&["--oauth", PUBLIC])
}

#[test]
fn a_grant_has_its_tokens_rights_survives_a_restart_and_ends_with_the_token() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    let (token, served) = (product.token(&["ada", "--deny", "off"]), start(&product));
    let challenge = format!(r#"Bearer resource_metadata="{PUBLIC}/.well-known/oauth-protected-resource/mcp""#);
    assert_eq!(served.anonymous().initialize().header("www-authenticate"), challenge);
    let app = App::register(&served, "Notes");
    let back = app.decide(&[("token", &token)]);
    assert_eq!((&*back["state"], &*back["iss"]), ("a&b", PUBLIC));
    let tokens = app.exchange(&back["code"], &[]);
    assert_eq!(app.exchange(&back["code"], &[])["error"], "invalid_grant");
    let stored = std::fs::read_to_string(product.state().join("grants.json")).unwrap();
    assert!(["access_token", "refresh_token"].iter().all(|key| !stored.contains(tokens[key].as_str().unwrap())));

    drop(served);
    assert_eq!(holder(&product.http(&[]), &tokens).status(), 401);
    let served = start(&product);
    let (app, granted) = (App { web: served.anonymous(), ..app }, holder(&served, &tokens).seeing(1));
    granted.ok("lock__on", json!({}));
    assert_eq!(granted.call("bmahs_call", json!({ "device": "lock", "action": "off" }))["ok"], false);
    assert_eq!(app.post(&app.page(&[]), &[("token", tokens["access_token"].as_str().unwrap())]).status, 403);

    assert_eq!(product.run(&["token", "revoke", "ada"]).code, 0);
    assert_eq!((granted.status(), &app.refresh(&tokens)["error"]), (401, &json!("invalid_grant")));
    eventually("the lease is given back", || !lock.is_held());
}

#[test]
fn a_refresh_may_be_repeated_at_once_but_a_later_reuse_ends_the_grant() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    let served = product.http(&["--oauth", PUBLIC, "--token", "sesame"]);
    let app = App::register(&served, "Notes");
    let old = app.sign_in("sesame");
    holder(&served, &old).seeing(1).ok("lock__on", json!({}));
    assert_eq!(App::register(&served, "Notes").refresh(&old)["error"], "invalid_grant");
    let [first, second] = [(); 2].map(|()| app.refresh(&old));
    // All are one owner, or the lock would be occupied.
    for tokens in [&old, &first, &second, &app.refresh(&first), &app.refresh(&second)] {
        holder(&served, tokens).ok("lock__off", json!({}));
    }

    let file = product.state().join("grants.json");
    let mut stored: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let spent = &mut stored["grants"][0]["earlier"][0]["spent"];
    *spent = (spent.as_u64().unwrap() - 120).into();
    let draft = file.with_extension("draft");
    std::fs::write(&draft, stored.to_string()).unwrap();
    std::fs::rename(draft, file).unwrap();
    assert_eq!(app.refresh(&old)["error"], "invalid_grant");
    assert_eq!((holder(&served, &second).status(), &app.refresh(&second)["error"]), (401, &json!("invalid_grant")));
}

#[test]
fn a_grant_that_version_0_1_0_stored_still_works() {
    let mut stored: Value = serde_json::from_str(include_str!("released-0.1.0/grants.json")).unwrap();
    let tokens: Value = serde_json::from_str(include_str!("released-0.1.0/token-response.json")).unwrap();
    // It would have run out long ago.
    stored["grants"][0]["issued"] = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().into();
    let product = Product::new(&[]);
    std::fs::create_dir(product.state()).unwrap();
    std::fs::write(product.state().join("grants.json"), stored.to_string()).unwrap();

    let served = product.http(&["--oauth", PUBLIC, "--token", "sesame"]);
    let app = App { web: served.anonymous(), id: stored["grants"][0]["client_id"].as_str().unwrap().into() };
    assert_eq!(holder(&served, &tokens).status(), 200);
    for tokens in [&app.refresh(&tokens), &app.refresh(&tokens), &tokens] {
        assert_eq!(holder(&served, tokens).status(), 200);
    }
    assert_eq!(product.run(&["token", "list", "--json"]).json()["tokens"][0]["name"], stored["grants"][0]["name"]);
}

#[test]
fn a_code_whose_approver_has_been_revoked_is_an_invalid_grant() {
    let product = Product::new(&[]);
    let (token, served) = (product.token(&["ada"]), start(&product));
    let app = App::register(&served, "Notes");
    let back = app.decide(&[("token", &token)]);
    assert_eq!(product.run(&["token", "revoke", "ada"]).code, 0);
    assert_eq!(app.exchange(&back["code"], &[])["error"], "invalid_grant");
}

#[test]
fn a_client_whose_name_has_no_latin_letters_is_listed_by_where_its_access_goes() {
    let product = Product::new(&[]);
    let (token, served) = (product.token(&["ada"]), start(&product));
    App::register(&served, "家庭助手").sign_in(&token);
    let list = product.run(&["token", "list", "--json"]).json();
    assert!(list["tokens"][1]["name"].as_str().unwrap().starts_with("ada.app-example-"), "{list}");
}

#[test]
fn the_client_or_the_operator_can_end_one_grant() {
    let product = Product::new(&[]);
    let (token, served) = (product.token(&["ada"]), start(&product));
    let app = App::register(&served, "My Notes");
    for key in ["access_token", "refresh_token"] {
        let tokens = app.sign_in(&token);
        for _ in 0..2 {
            assert_eq!(app.post("/oauth/revoke", &[("token", tokens[key].as_str().unwrap())]).status, 200);
        }
        assert_eq!(holder(&served, &tokens).status(), 401);
    }
    let (tokens, list) = (app.sign_in(&token), product.run(&["token", "list", "--json"]).json());
    let name = list["tokens"][1]["name"].as_str().unwrap();
    assert!(name.starts_with("ada.my-notes-") && product.run(&["token", "revoke", name]).code == 0);
    assert_eq!((holder(&served, &tokens).status(), served.bearer(&token).status()), (401, 200));
}

#[test]
fn a_code_needs_its_own_verifier_client_address_and_resource() {
    let product = Product::new(&[]);
    let (token, served) = (product.token(&["ada"]), start(&product));
    let (app, other) = (App::register(&served, "Notes"), App::register(&served, "Notes"));
    for change in [
        ("code_verifier", CHALLENGE),
        ("code_verifier", ""),
        ("client_id", &other.id),
        ("redirect_uri", "http://127.0.0.1:1/back"),
        ("resource", "https://other.example/mcp"),
    ] {
        let refusal = app.exchange(&app.decide(&[("token", &token)])["code"], &[change]);
        assert!(refusal["error"].is_string() && refusal["access_token"].is_null(), "{change:?}: {refusal}");
    }
    let denied = app.decide(&[("deny", "yes"), ("token", &token)]);
    assert_eq!((&*denied["error"], denied.get("code")), ("access_denied", None));
}

#[test]
fn a_bad_request_leads_nowhere() {
    let served = Product::new(&[]).http(&["--oauth", PUBLIC, "--token", "sesame"]);
    let app = App::register(&served, "Notes");
    for change in [
        ("redirect_uri", "https://app.example/back/else"),
        ("client_id", "unknown"),
        ("code_challenge", ""),
        ("code_challenge_method", "plain"),
        ("response_type", "token"),
        ("resource", "https://other.example/mcp"),
    ] {
        assert_eq!(app.web.bare("GET", &app.page(&[change])).status, 400, "{change:?}");
    }
    assert_eq!(app.web.bare("GET", &app.page(&[("redirect_uri", "http://127.0.0.1:2/back")])).status, 200);
    for uri in
        ["javascript:alert(1)", "http://app.example/", "https://app.example/#x", "https://a@app.example/", "back"]
    {
        let metadata = json!({ "redirect_uris": [uri] }).to_string();
        assert_eq!(app.web.send("POST", "/oauth/register", "application/json", &metadata).status, 400, "{uri}");
    }
}

#[test]
fn promise_7_the_consoles_secrets_approve_no_client() {
    let product = Product::new(&[]);
    let (token, served) = (product.token(&["ann", "--operator"]), start(&product));
    let app = App::register(&served, "App");
    for secret in [&token, &served.code] {
        assert_eq!(app.post(&app.page(&[]), &[("token", secret)]).status, 403);
    }
    assert!(app.post(&app.page(&[]), &[("token", &token)]).text().contains("opens only the console"));
}

#[test]
fn promise_9_the_page_names_the_client_as_text_and_cannot_be_framed_or_posted_from_afar() {
    let served = Product::new(&[]).http(&["--oauth", PUBLIC, "--token", "sesame"]);
    let app = App::register(&served, "<img src=x onerror=alert(1)>");
    let mut page = app.web.bare("GET", &app.page(&[("state", "\"><img>")]));
    assert!(page.header("content-security-policy").contains("frame-ancestors 'none'"));
    let html = page.text();
    assert!(html.contains("&lt;img src=x") && html.contains("app.example") && !html.contains("<img"), "{html}");
    assert_eq!(app.post(&app.page(&[]), &[("token", "wrong")]).status, 403);
    let afar = App { web: app.web.with("origin", "https://app.example"), ..app };
    assert_eq!(afar.post(&afar.page(&[]), &[("token", "sesame")]).status, 403);
}
