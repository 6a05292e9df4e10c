// Light or dark: the system's choice, unless the user makes another.

const KEY = "whale.theme";

export function startTheme(select) {
  const apply = () => {
    document.documentElement.dataset.theme = select.value;
    dispatchEvent(new Event("themechange"));
  };
  select.value = localStorage.getItem(KEY) ?? "system";
  select.addEventListener("change", () => {
    localStorage.setItem(KEY, select.value);
    apply();
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", apply);
  apply();
}
