// Ask for the service's token. The address stays, so a shared link opens once the token is in.

import { keepToken } from "../api.js";
import { h } from "../dom.js";
import { notice } from "../widgets.js";

export function signInView(refused, onSignedIn) {
  const input = h("input", { type: "password", required: true, autofocus: true, autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    keepToken(input.value);
    onSignedIn();
  };
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    h(
      "p.muted",
      "Use the token that the service was started with: ",
      h("code", "WHALE_TOKEN"),
      ", or else the file ",
      h("code", "token"),
      " in its ",
      h("code", "WHALE_HOME"),
      ".",
    ),
    refused && notice("bad", "The service refused that token. Check it, and try again."),
    h("label.field", "Token", input),
    h("button.primary", "Sign in"),
  );
}
