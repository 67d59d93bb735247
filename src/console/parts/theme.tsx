import type { VNode } from 'preact';
import { useState } from 'preact/hooks';

const KEY = 'weft.theme.v1';
const THEMES = { system: 'System theme', light: 'Light', dark: 'Dark' };

export function applyTheme(): void {
  document.documentElement.dataset.theme = localStorage.getItem(KEY) ?? 'system';
}

export function ThemePicker(): VNode {
  const [theme, setTheme] = useState(localStorage.getItem(KEY) ?? 'system');
  const choose = (chosen: string): void => {
    localStorage.setItem(KEY, chosen);
    applyTheme();
    setTheme(chosen);
  };
  return (
    <select aria-label="Theme" value={theme} onChange={({ currentTarget }) => choose(currentTarget.value)}>
      {Object.entries(THEMES).map(([value, label]) => (
        <option key={value} value={value}>
          {label}
        </option>
      ))}
    </select>
  );
}
